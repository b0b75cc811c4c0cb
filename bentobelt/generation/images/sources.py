"""An image's bytes, from the data in a request or from a host that the settings list."""

import asyncio
import base64
import binascii
import threading
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import unquote

import aiohttp
from yarl import URL

from bentobelt.errors import InvalidRequest, Overloaded

MAX_FETCHED_BYTES = 20 * 2**20  # of one image
FETCH_SECONDS = 20  # for all of a request's
MAX_REDIRECTS = 3
MAX_FETCHING = 8  # at once. Each holds one of the threads that prepare every request
REDIRECTS = (301, 302, 303, 307, 308)
AS_DATA = "send the image as data, in base64"


class ImageSources:
    """`hosts` are names, each with a port if that is not the usual one. Any thread may use it."""

    def __init__(self, hosts: Collection[str]) -> None:
        self._hosts = {host.lower() for host in hosts}
        self._fetching = threading.BoundedSemaphore(MAX_FETCHING)

    def read(self, source: str, started: float) -> bytes:
        """`started` is when the request's first image was read, on the monotonic clock."""
        if source[:5].lower() == "data:":
            return _decoded(source)
        url = self._allowed(source)
        if not self._fetching.acquire(blocking=False):
            raise Overloaded(f"{MAX_FETCHING} images are being fetched already")
        try:
            with ThreadPoolExecutor(1) as apart:  # the caller's thread may have an event loop of its own
                seconds = started + FETCH_SECONDS - time.monotonic()
                return apart.submit(lambda: asyncio.run(asyncio.wait_for(self._fetch(url), seconds))).result()
        except TimeoutError:
            raise InvalidRequest(f"the request's images were not fetched within {FETCH_SECONDS} s") from None
        except (aiohttp.ClientError, OSError, UnicodeError) as error:
            raise InvalidRequest(f"it cannot be fetched from {url.host} ({type(error).__name__})") from None
        finally:
            self._fetching.release()

    def _allowed(self, source: str, base: URL | None = None) -> URL:
        try:
            url = base.join(URL(source)) if base else URL(source)
            port = url.port
        except ValueError:
            raise InvalidRequest(f"its URL is malformed: {AS_DATA}") from None
        if url.scheme not in ("http", "https") or not url.host:
            raise InvalidRequest(f"files and paths are never read: {AS_DATA}, in a URL that starts with data:")
        names = {f"{url.host_subcomponent}:{port}", url.host_subcomponent if url.is_default_port() else None}
        if self._hosts.isdisjoint(names):
            how = "it redirects to a URL" if base else "it is a URL"
            raise InvalidRequest(f"{how} whose host is not in the setting image_hosts: {AS_DATA}")
        return url.with_user(None)

    async def _fetch(self, url: URL) -> bytes:
        options = {"allow_redirects": False, "headers": {"Accept-Encoding": "identity"}}
        async with aiohttp.ClientSession(auto_decompress=False, cookie_jar=aiohttp.DummyCookieJar()) as session:
            for _ in range(1 + MAX_REDIRECTS):
                async with session.get(url, **options) as reply:  # type: ignore[arg-type]
                    if reply.status not in REDIRECTS:
                        return await _body(reply)
                    url = self._allowed(reply.headers.get("Location", ""), url)
        raise InvalidRequest(f"its URL redirects more than {MAX_REDIRECTS} times")


async def _body(reply: aiohttp.ClientResponse) -> bytes:
    if reply.status != 200:
        raise InvalidRequest(f"its host answers with the status {reply.status}")
    body = bytearray()
    async for piece in reply.content.iter_any():
        body += piece
        if len(body) > MAX_FETCHED_BYTES:
            raise InvalidRequest(f"it is over the limit of {MAX_FETCHED_BYTES // 2**20} MiB for a fetched image")
    return bytes(body)


def _decoded(source: str) -> bytes:
    """As a browser reads it: lines may be wrapped, and the padding left out."""
    header, _, data = source.partition(",")
    if not header.lower().endswith("base64"):
        raise InvalidRequest("its data must be in base64, as in data:image/png;base64,...")
    try:
        letters = "".join(unquote(data).split()).rstrip("=")
        return base64.b64decode(letters + "=" * (-len(letters) % 4), altchars=b"-_", validate=True)
    except (binascii.Error, ValueError):
        raise InvalidRequest("its data is not valid base64") from None
