"""Publishing the messages that notify workers."""

import threading
import time

import structlog
from celery import Celery

log = structlog.get_logger()
_RETRY_DELAY_S = 1


class TaskPublisher:
    """Publishes from a dedicated thread, so that an unresponsive broker blocks no caller."""

    def __init__(self, app: Celery) -> None:
        self._app = app
        self._pending_queues: set[str] = set()
        self._condition = threading.Condition()
        self._thread: threading.Thread | None = None

    def notify_queue(self, queue: str) -> None:
        """Ensure that `queue` has a message. A task that claims work notifies `queue` again."""
        with self._condition:
            self._pending_queues.add(queue)
            self._condition.notify()
            if self._thread is None:
                self._thread = threading.Thread(target=self._run_loop, daemon=True)
                self._thread.start()

    def _run_loop(self) -> None:
        while True:
            with self._condition:
                self._condition.wait_for(lambda: self._pending_queues)
                queues = self._pending_queues
                self._pending_queues = set()
            try:
                self._publish_messages(queues)
            except Exception as error:  # the exception types differ between transports
                log.warning(
                    "Publishing to the broker failed; the sweep will retry", error=str(error)
                )
                time.sleep(_RETRY_DELAY_S)

    def _publish_messages(self, queues: set[str]) -> None:
        with self._app.producer_or_acquire() as producer:
            try:
                for queue in queues:
                    if not producer.channel.queue_declare(queue).message_count:
                        self._app.send_task(queue.partition(":")[0], queue=queue, producer=producer)
            except Exception:
                producer.connection.collect()  # reset the pooled connection to force a reconnect
                raise
