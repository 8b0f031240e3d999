"""Users' directories and buckets."""
