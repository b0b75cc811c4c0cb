"""What passes between an engine's process and the one that started it. Requests go by their numbers."""

import dataclasses
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from bentobelt.engine.messages import Output, Report

OutputRow = tuple[Any, ...]  # an Output's fields after `request`, which pickle several times faster than it does
row_of: Callable[[Output], OutputRow] = operator.attrgetter(*[field.name for field in dataclasses.fields(Output)[1:]])


@dataclass(frozen=True)
class Stepped:
    """Follows every step, and a step follows every command."""

    report: Report  # without its outputs
    rows: list[tuple[int, OutputRow]]
    rest_seconds: float  # until its next step, if no command comes
