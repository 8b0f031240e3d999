"""Connections, tables and statement helpers."""
