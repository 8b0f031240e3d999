"""Starts, monitors and stops worker processes."""
