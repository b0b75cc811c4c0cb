"""Opening text files as people really save them."""

import codecs
import io
import json
from pathlib import Path
from typing import TextIO

# Python's own handlers either raise on some bytes of UTF-16 and UTF-32, or leave what could be real text.
MARK_INVALID = "bentobelt.mark_invalid"
codecs.register_error(MARK_INVALID, lambda error: ("\udcff", error.end))


def open_text(path: Path) -> TextIO:
    """UTF-8, UTF-16 or UTF-32, with any line ending. Bytes that are not valid become lone surrogates: see `is_text`.

    With no byte order mark, UTF-16 is told by its first character, which must be Latin-1.
    """
    file = path.open("rb")
    encoding = json.detect_encoding(file.peek(4))
    return io.TextIOWrapper(file, encoding, MARK_INVALID)


def is_text(text: str) -> bool:
    """False if it holds lone surrogates. Another encoding is never guessed."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
