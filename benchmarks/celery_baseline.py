"""The conventional Celery design, as a baseline: one task, object and commit per image.

It processes an image as captiond does with stubbed inference, without leases, cache or counters.
"""

import hashlib
import io
import os
from functools import cache

import psycopg
import urllib3
from celery import Celery
from PIL import Image

from captiond_core.images.decode import DecodedImage, ResizeSpec, decode_image
from captiond_core.settings import Settings
from captiond_core.storage import open_storage

CREATE_TABLE = (
    "CREATE TABLE baseline (sha256 text PRIMARY KEY, url text, caption text, thumbnail bytea)"
)

app = Celery(broker=os.environ.get("CAPTIOND_BROKER_URL"))
app.conf.update(task_ignore_result=True, task_acks_late=True)


@cache
def get_connections():
    settings = Settings()
    database = psycopg.connect(settings.database_url, autocommit=True)
    return (
        settings,
        urllib3.PoolManager(),
        open_storage(settings, namespace="baseline", create_missing=True),
        database,
    )


@app.task(name="fetch")
def fetch_image(url, side_px):
    _, http_pool, storage, _ = get_connections()
    content = http_pool.request("GET", url).data
    object_key = hashlib.sha256(content).hexdigest()
    storage.put(object_key, io.BytesIO(content), durable=False)
    caption_image.delay(url, object_key, side_px)


@app.task(name="caption")
def caption_image(url, object_key, side_px):
    settings, _, storage, _ = get_connections()
    store_result(
        url,
        object_key,
        decode_image(
            storage.get(object_key),
            resize_spec=ResizeSpec.from_square_side(side_px),
            settings=settings,
        ),
    )
    storage.delete([object_key])


@app.task(name="store_stub_result")
def store_stub_result(url, _):
    store_result(
        url, hashlib.sha256(url.encode()).hexdigest(), DecodedImage(Image.new("RGB", (1, 1)), 1, 1)
    )


def store_result(url, object_key, image):
    *_, database = get_connections()
    row = (object_key, url, "Pixels.", image.encode_thumbnail())
    database.execute("INSERT INTO baseline VALUES (%s, %s, %s, %s)", row)
