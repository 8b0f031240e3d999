"""Credentials are masked in any URL, and no other text changes."""

import string

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from captiond_core.urls import mask_url_password


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("http://ann:secret@host/a.jpg", "http://ann:***@host/a.jpg"),
        (" HTTPS://ann:sécret€@host", " HTTPS://ann:***@host"),
        ("http://ann:se@cr/e#t?@host/a.jpg", "http://ann:***@host/a.jpg"),
        ("http://ann:se@cr et@host/a b.jpg", "http://ann:***@host/a b.jpg"),
        ("http://ann:/secret@host/a.jpg", "http://ann:***@host/a.jpg"),
        ("http://ann:12#secret@host/a.jpg", "http://ann:***@host/a.jpg"),
        ("http://ann:99999/secret@host/a.jpg", "http://ann:***@host/a.jpg"),
        ("http://ann:1234@[::1]:80/a@2x.png", "http://ann:***@[::1]:80/a@2x.png"),
        ("http://ann:secret@a.example/a@2x.png", "http://ann:***@a.example/a@2x.png"),
        ("http://ann@a.example:secret@host/", "http://ann@a.example:***@host/"),
        ("http://Ann Lee:secret@host/", "http://Ann Lee:***@host/"),
        ("http://ann:secret@", "http://ann:***@"),
        ("http:/ann:secret@host/a.jpg", "http:/ann:***@host/a.jpg"),
        ("http:\\\\ann:secret@host/a.jpg", "http:\\\\ann:***@host/a.jpg"),
        ("ann:secret@a.example/a.jpg", "ann:***@a.example/a.jpg"),
        ("//ann:secret@a.example/a.jpg", "//ann:***@a.example/a.jpg"),
        ("https://token@host/a@2x.png", "https://***@host/a@2x.png"),
        ("https://token@host:8080/a@2x.png", "https://***@host:8080/a@2x.png"),
        ("https://token@host:8080", "https://***@host:8080"),
        ("https://token:@host/a.jpg", "https://***@host/a.jpg"),
        ("postgresql+psycopg://ann:secret@db/x", "postgresql+psycopg://ann:***@db/x"),
        ("https://a.example/?u=ftp://ann:secret@b/", "https://a.example/?u=ftp://ann:***@b/"),
        (
            "Tried redis://:one@cache/0 and 'amqp://ann:two@queue:5672/' as celery@node.",
            "Tried redis://:***@cache/0 and 'amqp://ann:***@queue:5672/' as celery@node.",
        ),
    ],
)
def test_credentials_are_masked(text, expected):
    assert mask_url_password(text) == expected
    assert mask_url_password(expected) == expected


@pytest.mark.parametrize(
    "text",
    [
        "https://a.example/logo@2x.png",
        "https://a.example:8443/@ann/a:b@2x.png",
        "http://[::1]:8000/logo@2x.png",
        "https://a.example?email=ann@b.example",
        "s3://bucket/12:30@home/a.jpg",
        "file://C:/photos/logo@2x.png",
        "sqlite:////data/ann:x@y/captiond.db",
        "/photos/ann:x@a.example/logo@2x.png",
        "C:\\photos\\logo@2x.png",
        "scan:1@2x.png",
        "mailto:ann@a.example",
        "redis://cache:6379: refused for celery@node",
        "http://a.example is down, so write to ann@a.example",
    ],
)
def test_text_without_credentials_is_unchanged(text):
    assert mask_url_password(text) == text


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text(string.ascii_letters + "ö€@/#?:%\\[]!$&'", min_size=1))
def test_no_character_of_a_password_remains(password):
    masked_url = mask_url_password(f"https://ann:{password}@a.example/b.jpg")
    assert masked_url == "https://ann:***@a.example/b.jpg"
