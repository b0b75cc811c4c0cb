"""What passes between an engine's process and the one that started it. Requests go by their numbers."""

import dataclasses
import operator
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

import torch

from bentobelt.decoding.grammar import GuideRecipe
from bentobelt.engine.messages import Output, Report, Request
from bentobelt.errors import BentobeltError, StartupError, brief
from bentobelt.generation.blueprint import BuiltEngine
from bentobelt.lowrank import AdapterWeights

OutputRow = tuple[Any, ...]  # an Output's fields after `request`, which pickle several times faster than it does
row_of: Callable[[Output], OutputRow] = operator.attrgetter(*[field.name for field in dataclasses.fields(Output)[1:]])


@dataclass(frozen=True)
class Start:
    """The first command. It is answered with the model's facts, or with an exception."""

    build: Callable[[], BuiltEngine]
    device: torch.device
    threads: int
    log_level: int


@dataclass(frozen=True)
class Add:
    number: int
    request: Request  # without its guide, which is made again from the recipe
    recipe: GuideRecipe | None


@dataclass(frozen=True)
class Steer:
    number: int
    action: Literal["cancel", "pause", "resume"]


@dataclass(frozen=True)
class SetAdapter:
    name: str
    weights: AdapterWeights | None


@dataclass(frozen=True)
class AdapterSet:
    """The answer to SetAdapter."""

    outcome: int | StartupError


Command = Add | Steer | SetAdapter


@dataclass(frozen=True)
class Stepped:
    """Follows every step, and a step follows every command."""

    report: Report  # without its outputs
    rows: list[tuple[int, OutputRow]]
    rest_seconds: float  # until its next step, if no command comes


def sendable(error: BaseException) -> Exception:
    """A foreign exception may not survive pickling, and none keeps its traceback."""
    if isinstance(error, BentobeltError):
        return error
    stand_in = RuntimeError(f"{type(error).__name__}: {brief(error)}")
    stand_in.add_note("In the engine's process:\n" + "".join(traceback.format_exception(error)))
    return stand_in
