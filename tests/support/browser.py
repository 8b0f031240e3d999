"""The system's Chromium, driven by Playwright."""

import shutil
from contextlib import contextmanager

from playwright.sync_api import sync_playwright


@contextmanager
def launch_chromium(*flags):
    executable_path = shutil.which("chromium") or shutil.which("chromium-browser")
    assert executable_path, "These tests need `chromium` on the PATH."
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=executable_path, args=flags)
        yield browser
        browser.close()


def sign_in(page, key):
    page.get_by_label("API key").fill(key)
    page.get_by_role("button", name="Sign in").click()
    page.get_by_role("button", name="Sign out").wait_for()
