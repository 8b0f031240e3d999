"""A multipart body that reads one file at a time; httpx's encoder needs all files open at once."""

import json
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from captiond_core.paths import escape_path

Url = str | Mapping[str, Any]
File = os.PathLike[str] | bytes

_FILE_NAME_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "\r": "%0D", "\n": "%0A"})


def is_file(image: object) -> bool:
    return isinstance(image, os.PathLike | bytes)


class MultipartBody:
    """An iterable of chunks that can be iterated again for a retry."""

    def __init__(
        self,
        file_field: str,
        images: Sequence[Url | File],
        fields: Mapping[str, Any],
        *,
        file_names: Sequence[str] | None = None,
    ) -> None:
        self._file_field = file_field
        self._images = images
        self._fields = fields
        self._file_names = file_names
        self._boundary = secrets.token_hex(16)

    def to_request_options(self, **headers: str) -> dict[str, Any]:
        content_type = f"multipart/form-data; boundary={self._boundary}"
        return {"content": self, "headers": {**headers, "Content-Type": content_type}}

    def __iter__(self) -> Iterator[bytes]:
        for name, value in self._fields.items():
            yield self._encode_field(name, value)
        for index, image in enumerate(self._images):
            if isinstance(image, bytes):
                file_name = self._file_names[index] if self._file_names else f"image-{index}"
                yield self._encode_file(file_name, image)
            elif isinstance(image, os.PathLike):
                yield self._encode_file(escape_path(Path(image).name), Path(image).read_bytes())
            else:
                url_object = {"url": image} if isinstance(image, str) else dict(image)
                yield self._encode_field("url", url_object)
        yield f"--{self._boundary}--\r\n".encode()

    def _encode_field(self, name: str, value: Any) -> bytes:
        text = value if isinstance(value, str) else json.dumps(value)
        return self._encode_part(f'name="{name}"', text.encode())

    def _encode_file(self, file_name: str, content: bytes) -> bytes:
        file_name = file_name.translate(_FILE_NAME_ESCAPES)
        return self._encode_part(f'name="{self._file_field}"; filename="{file_name}"', content)

    def _encode_part(self, disposition: str, content: bytes) -> bytes:
        headers = f"--{self._boundary}\r\nContent-Disposition: form-data; {disposition}\r\n\r\n"
        return headers.encode() + content + b"\r\n"
