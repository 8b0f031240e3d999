"""FIFO channels, and the SQLite broker that uses them."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from captiond_core.broker.celery_app import create_celery_app
from captiond_core.ipc import FifoChannel
from captiond_core.settings import Settings


def test_publish_reaches_all_subscribers_without_blocking(tmp_path):
    channel = FifoChannel(tmp_path / "channel")
    channel.publish("early")
    with closing(channel.subscribe()) as reader, closing(channel.subscribe()) as stalled_reader:
        os.close(channel.subscribe().descriptor)  # simulates a killed subscriber
        for index in range(3000):  # exceeds the FIFO's buffer
            message = f"{index:032}"
            channel.publish(message)
            assert reader.receive() == [message]
        assert set(map(len, stalled_reader.receive())) == {32}
        assert len(list((tmp_path / "channel").iterdir())) == 2
    assert not list((tmp_path / "channel").iterdir())


@pytest.mark.parametrize("supports_fifos", [True, False])
def test_sqlite_broker_delivers_each_message_once_and_deletes_it(tmp_path, supports_fifos):
    if not supports_fifos:
        (tmp_path / "bells").touch()
    app = create_celery_app(Settings(home=tmp_path))
    bodies = []

    def consume_messages():
        with app.connection_for_read() as connection:
            channel = connection.default_channel
            channel.basic_consume(
                "consumed", True, lambda message: bodies.append(message.body), "tag"
            )
            while len(bodies) < 200:
                with suppress(TimeoutError):
                    connection.drain_events()

    with ThreadPoolExecutor() as pool, app.connection_for_write() as connection:
        consumers = [pool.submit(consume_messages) for _ in range(3)]
        for queue, index in [("other", 0), *(("consumed", index) for index in range(200))]:
            connection.Producer().publish(str(index), routing_key=queue)
        for consumer in consumers:
            consumer.result(60)
        queue_sizes = [
            connection.default_channel.queue_declare(queue)[1] for queue in ("consumed", "other")
        ]
    assert (sorted(map(int, bodies)), queue_sizes) == (list(range(200)), [0, 1])
