"""Celery's configuration."""

from urllib.parse import quote

from celery import Celery

from captiond_core.broker import SWEEP
from captiond_core.settings import Settings


def create_celery_app(settings: Settings) -> Celery:
    app = Celery("captiond", set_as_current=False)
    url = settings.broker_url
    if url is None:
        url = f"sqlite://{quote(bytes(settings.get_home_path('queue.db')))}"
        app.conf.broker_transport = "captiond_core.broker.sqlite_transport:Transport"
    else:
        from captiond_core.broker import redis_transport  # redis-py is slow to import

        app.conf.update(redis_transport.build_celery_config(url))
        url = url.partition("?")[0]  # the query parameters are now in app.conf
    app.conf.update(
        # Celery lets CELERY_BROKER_URL, which may be another program's, override `broker_url`.
        broker_read_url=url,
        broker_write_url=url,
        broker_connection_retry_on_startup=True,
        broker_connection_max_retries=None,
        task_ignore_result=True,
        task_publish_retry=False,
        worker_enable_remote_control=False,
    )
    return app


def check_broker(app: Celery) -> None:
    """Raise the transport's error if the broker is unreachable."""
    with app.connection_for_write() as connection:
        connection.default_channel.queue_declare(SWEEP)
