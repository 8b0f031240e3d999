"""Fetching one image URL."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.http.client import OutboundClient, build_status_error
from captiond_core.http.redirects import RedirectChain, is_redirect
from captiond_core.images.formats import check_file_size
from captiond_core.settings import Settings
from captiond_core.storage.spool import Spool

# Listing WebP or AVIF in `Accept` makes image CDNs re-encode, which reduces caption quality.
_HEADERS = {"Accept": "image/*,*/*;q=0.8"}


@asynccontextmanager
async def enforce_fetch_timeout(settings: Settings) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(settings.fetch_timeout_seconds):
            yield
    except TimeoutError:
        raise CaptiondError(
            ErrorCode.TIMED_OUT,
            f"The image was not fetched within {settings.fetch_timeout_seconds:g} seconds "
            "(CAPTIOND_FETCH_TIMEOUT_SECONDS).",
        ) from None


async def download_image(
    client: OutboundClient, url: str, spool: Spool, settings: Settings
) -> None:
    """Write the body at `url` to `spool`. Each redirect updates `spool.final_url`."""
    redirect_chain = None
    headers = _HEADERS
    while True:
        async with client.send_request("GET", url, headers=headers) as response:
            if is_redirect(response):
                redirect_chain = redirect_chain or RedirectChain()
                url, redirect_headers = redirect_chain.follow_redirect(response)
                headers = _HEADERS | redirect_headers
                spool.final_url = url
                continue
            if not 200 <= response.status < 300:
                raise build_status_error(response)
            check_file_size(response.content_length or 0, limit_bytes=settings.max_image_bytes)
            async for chunk in response.content.iter_any():
                spool.write(chunk)
            spool.validate_format()
            return
