"""Servers, harnesses and sample inputs shared by the tests and benchmarks."""
