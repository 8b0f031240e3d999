"""Periodic recovery and cleanup."""
