"""The names of the Celery queues.

A message has no payload: it only signals that its queue may have work. The work itself is in the
database, so a lost, late or duplicate message is harmless.
"""

import hashlib

# Each constant names both a task and its queue.
FETCH = "captiond.fetch"
DELIVER = "captiond.deliver"
SWEEP = "captiond.sweep"
CLEANUP = "captiond.cleanup"
BULK = "captiond.bulk"
SCHEDULE = "captiond.schedule"
ARCHIVE_ORIGINAL = "captiond.archive_original"
CAPTION = "captiond.caption"


def get_caption_queue(model: str) -> str:
    return f"{CAPTION}:{hashlib.sha256(model.encode()).hexdigest()[:16]}"
