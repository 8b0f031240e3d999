"""Stored captions and corrections, and their conversion to items and exports."""
