"""Counting the tokens of a call for its key, the metrics and its span. An engine counts its own."""

from collections.abc import Mapping
from typing import Any

from bentobelt.errors import InvalidRequest, InvalidRow, Overloaded, Unavailable
from bentobelt.runtime.calls import caller
from bentobelt.runtime.declaration import Method
from bentobelt.runtime.telemetry.meters import Meter
from bentobelt.runtime.telemetry.tracing import CallTrace

REPORTING = ("embed", "score")  # the methods whose results may have `tokens` in each row
BYTES_PER_TOKEN = 3  # a little under what English has
NOT_RUN = (InvalidRequest, Overloaded, Unavailable)


def counts_tokens(name: str, method: Method, is_adopted: bool) -> bool:
    is_reporting = name in REPORTING and not (is_adopted or method.streams)
    return is_reporting or method.count_tokens is not None


class Charge:
    """A key with a limit is charged before the call is queued, or all that came together would be let in.

    A method that reports its tokens has the last word, and so needs no earlier count for any other key.
    """

    def __init__(self, runner: str, name: str, method: Method, meter: Meter) -> None:
        self._runner = runner
        self._method = method
        self._meter = meter
        self._reports = name in REPORTING and not method.streams
        self._usage = caller.usage.get()
        self._prompt_tokens = 0
        self._output_tokens = 0

    @property
    def counts_first(self) -> bool:
        return not self._reports or bool(self._usage and self._usage.limit)

    def count(self, instance: Any, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> int:
        """It may take long."""
        if self._method.count_tokens:
            return self._method.count_tokens(instance, *args, **kwargs)
        return _estimate([*args, *kwargs.values()])

    def admit(self, tokens: int) -> None:
        """Raises RateLimited if the key has none left."""
        if self._usage:
            self._usage.admit(self._runner, tokens)
        self._prompt_tokens = tokens

    def add_item(self) -> None:
        """Each item of a stream counts as one token of output."""
        self._output_tokens += 1
        self._meter.output_tokens.inc()
        if self._usage:
            self._usage.count(self._runner, output_tokens=1)

    def take_result(self, rows: Any) -> None:
        if not self._reports:
            return
        counts = [row.get("tokens") for row in rows if isinstance(row, dict)] if isinstance(rows, list) else []
        reported = [count for count in counts if isinstance(count, int)]
        if reported or not self._method.count_tokens:
            self._correct(sum(reported))

    def end(self, error: BaseException | None, trace: CallTrace | None) -> None:
        """A call with a bad row stays charged, since the rows before it may have run."""
        if isinstance(error, NOT_RUN) and not isinstance(error, InvalidRow) and not self._output_tokens:
            self._correct(0)
        self._meter.prompt_tokens.inc(self._prompt_tokens)
        if trace:
            trace.count(self._prompt_tokens, self._output_tokens)

    def _correct(self, tokens: int) -> None:
        if self._usage:
            self._usage.count(self._runner, prompt_tokens=tokens - self._prompt_tokens)
        self._prompt_tokens = tokens


def _estimate(value: Any) -> int:
    if isinstance(value, str):
        return len(value.encode(errors="replace")) // BYTES_PER_TOKEN + 1
    return sum(map(_estimate, value)) if isinstance(value, list | tuple) else 0
