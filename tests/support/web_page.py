"""Serves the page that `captiond export --web` writes, and drives it in Chromium."""

import threading
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

from playwright.sync_api import expect

from captiond_core.inference.captioner import Captioner
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from tests.support.browser import launch_chromium

_SOFTWARE_WEBGPU_FLAGS = ("--enable-unsafe-webgpu", "--use-webgpu-adapter=swiftshader")
_DECODING_CASES = [(1, 48), (3, 48), (8, 48), (1, 4), (4, 4)]  # (num_beams, max_tokens)
_STATUS_TIMEOUT_MS = 300_000


@contextmanager
def open_page(directory, *browser_flags):
    """Yield the page, and a list to which the server appends its request lines."""
    request_lines = []
    page_errors = []

    class RecordingHandler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            request_lines.append(self.requestline)

    handler = partial(RecordingHandler, directory=directory)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            with launch_chromium(*browser_flags) as browser:
                page = browser.new_page()
                page.on("pageerror", page_errors.append)
                page.goto(f"http://127.0.0.1:{server.server_port}/")
                yield page, request_lines
        finally:
            server.shutdown()
    assert page_errors == []


def wait_for_status(page):
    """Wait until no operation is in progress, and return the status text."""
    expect(page.locator("#status")).not_to_contain_text("…", timeout=_STATUS_TIMEOUT_MS)
    return page.locator("#status").inner_text()


def select_image(page, image_bytes):
    page.get_by_label("Image").set_input_files(
        {"name": "a", "mimeType": "image/png", "buffer": image_bytes}
    )


def caption_image_in_page(page, image_bytes, decoding_cases):
    """Yield (caption, is_truncated) for every (num_beams, max_tokens) in `decoding_cases`."""
    select_image(page, image_bytes)
    for num_beams, max_tokens in decoding_cases:
        page.get_by_label("Search").select_option(str(num_beams))
        page.get_by_label("Max tokens").fill(str(max_tokens))
        page.get_by_label("Max tokens").blur()
        is_truncated = "Truncated" in wait_for_status(page)
        yield page.locator("#caption").inner_text(), is_truncated


def caption_image_in_python(captioner, image_bytes, num_beams, max_tokens):
    options = Options(beams=num_beams, max_tokens=max_tokens)
    [(_, result)] = captioner.caption_images([(0, image_bytes, options)])
    return result.caption.text, result.caption.truncated


def assert_page_matches_python(web_directory, model_directory, images, *, backend):
    """Assert that the page gives the exported model's captions, with no network requests."""
    captioner = Captioner.load(Settings(model=str(model_directory), device="cpu"))
    browser_flags = _SOFTWARE_WEBGPU_FLAGS if backend == "WebGPU" else ()
    with open_page(web_directory, *browser_flags) as (page, request_lines):
        assert wait_for_status(page) == f"Ready, on {backend}."
        request_lines.clear()
        page.context.set_offline(True)
        actual = [
            result
            for image_bytes in images
            for result in caption_image_in_page(page, image_bytes, _DECODING_CASES)
        ]
        assert actual == [
            caption_image_in_python(captioner, image_bytes, *case)
            for image_bytes in images
            for case in _DECODING_CASES
        ]
        assert {is_truncated for _, is_truncated in actual} == {True, False}
        assert list(caption_image_in_page(page, b"no image", _DECODING_CASES[:1])) == [("", False)]
        assert "cannot read that file" in wait_for_status(page)
        assert request_lines == []
