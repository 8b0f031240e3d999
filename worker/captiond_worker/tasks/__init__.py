"""One module for each Celery task."""
