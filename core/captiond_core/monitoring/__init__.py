"""Queries for metrics, health checks and the overview page."""
