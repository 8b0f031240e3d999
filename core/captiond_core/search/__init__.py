"""Search and retrieval of results across jobs."""
