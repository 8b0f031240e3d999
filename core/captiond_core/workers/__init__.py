"""The registry of running workers."""
