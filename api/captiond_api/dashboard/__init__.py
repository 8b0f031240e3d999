"""The dashboard. Its pages are read-only; their buttons call the public API."""
