"""Logs, error reports and metric counters."""
