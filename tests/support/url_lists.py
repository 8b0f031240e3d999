"""Helpers that parse a URL list from its content."""

import tempfile
from pathlib import Path

from captiond_core.filesystem.allowlist import PathAllowlist
from captiond_core.filesystem.local import LocalFileSystem
from captiond_core.settings import Settings
from captiond_core.sources.url_list import UrlListSource

URL_A = "https://h.example/a.jpg"
URL_B = "https://h.example/b.png"
URL_C = "https://h.example/c.webp"

_SETTINGS = Settings()


def read_entries(content, url_column=None, encoding=None):
    with tempfile.NamedTemporaryFile() as file:
        Path(file.name).write_bytes(content if isinstance(content, bytes) else content.encode())
        filesystem = LocalFileSystem(PathAllowlist([file.name], _SETTINGS))
        return list(UrlListSource(filesystem, file.name, url_column, encoding).scan())


def read_images(content, url_column=None, encoding=None):
    return [
        (entry.source, entry.custom_id, entry.context)
        for entry in read_entries(content, url_column, encoding)
        if entry.entry_type == "image"
    ]


def read_notes(content):
    return [entry.note for entry in read_entries(content) if entry.entry_type == "note"]
