"""Benchmarks and their baselines. See docs/performance.md."""
