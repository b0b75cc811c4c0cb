"""Opening text files as people really save them."""

import codecs
import io
from pathlib import Path
from typing import TextIO

_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def open_text(path: Path) -> TextIO:
    """UTF-8, UTF-16 or UTF-32, with any line ending. Bytes that are not valid become lone surrogates: see `is_text`."""
    file = path.open("rb")
    head = file.peek(256)[:256]
    encoding = next((name for mark, name in _MARKS if head.startswith(mark)), "utf-8-sig")
    if encoding == "utf-8-sig" and head.count(0) > len(head) // 4:  # UTF-16 with no mark
        encoding = "utf-16-le" if head[1::2].count(0) > head[::2].count(0) else "utf-16-be"
    return io.TextIOWrapper(file, encoding, "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass")


def is_text(text: str) -> bool:
    """False if it holds lone surrogates. Another encoding is never guessed."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
