"""Readers that parse CSV, JSON and workbooks into rows."""
