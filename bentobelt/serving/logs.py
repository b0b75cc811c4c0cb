"""A server's log, at the level and in the format that the settings give."""

import io
import json
import logging
import sys
from datetime import UTC, datetime
from typing import TextIO

from bentobelt.settings import Settings

FIELDS = "fields"  # an attribute of a record, given as `extra`, whose items a JSON line has too


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **getattr(record, FIELDS, {}),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line, default=str)


class _JsonLines(io.TextIOBase):
    """For standard error, to which libraries write their warnings and progress bars past `logging`."""

    def __init__(self, stream: TextIO) -> None:
        self._stream = stream
        self._unfinished = ""

    def write(self, text: str) -> int:
        *lines, self._unfinished = (self._unfinished + text).split("\n")
        self._unfinished = self._unfinished.rpartition("\r")[2]
        for line in lines:
            if message := line.rstrip().rpartition("\r")[2]:
                record = logging.LogRecord("stderr", logging.WARNING, "", 0, message, None, None)
                self._stream.write(JsonFormatter().format(record) + "\n")
        return len(text)

    def flush(self) -> None:
        self._stream.flush()

    def fileno(self) -> int:
        return self._stream.fileno()


def configure(settings: Settings) -> None:
    """Once BentoML has set up its handler, which all loggers share. Other libraries' levels are only ever raised."""
    level = logging.getLevelNamesMapping()[settings.log_level.upper()]
    logging.getLogger("bentobelt").setLevel(level)
    if level > logging.INFO:
        for logger in (logging.getLogger(), logging.getLogger("bentoml")):
            logger.setLevel(max(level, logger.getEffectiveLevel()))
    if settings.log_format == "json":
        if not isinstance(sys.stderr, _JsonLines):
            sys.stderr = _JsonLines(sys.stderr)
        for handler in logging.getLogger().handlers:
            handler.setFormatter(JsonFormatter())
