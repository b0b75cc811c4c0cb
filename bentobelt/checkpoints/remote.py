"""Reading parts of a file on the hub, so that a model can be judged by its header before it is fetched."""

import io
from http import HTTPStatus
from typing import IO, Any

from huggingface_hub import get_session, hf_raise_for_status
from huggingface_hub.utils import build_hf_headers  # type: ignore[attr-defined]

from bentobelt.errors import brief

REQUEST_BYTES = 2**22
TIMEOUT_SECONDS = 60


def open_remote(url: str) -> IO[bytes] | None:
    """None if the server gives only whole files."""
    if _get(url, start=0, length=1) is None:
        return None
    return io.BufferedReader(_RemoteFile(url), REQUEST_BYTES)


class _RemoteFile(io.RawIOBase):
    def __init__(self, url: str) -> None:
        self._url = url
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._position}
        self._position = origins[whence] + offset
        return self._position

    def readinto(self, buffer: Any) -> int:
        data = _get(self._url, self._position, len(buffer)) or b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


def _get(url: str, start: int, length: int) -> bytes | None:
    """None if the server has no such part, or would send the whole file."""
    headers = build_hf_headers() | {"Range": f"bytes={start}-{start + length - 1}", "Accept-Encoding": "identity"}
    try:
        request = get_session().stream("GET", url, headers=headers, follow_redirects=True, timeout=TIMEOUT_SECONDS)
        with request as response:
            if response.status_code in (HTTPStatus.OK, HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE):
                return None
            hf_raise_for_status(response)
            return response.read()[:length]
    except Exception as error:
        raise OSError(f"the hub does not give its header: {brief(error)}") from error
