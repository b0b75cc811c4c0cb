"""What requests can name as their model: the runners, and their adapters. Nothing else is ever looked for."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bentobelt.runtime.runner import Runner, served_model_of

Serves = Callable[[Runner], bool]


class Served(NamedTuple):
    runner: Runner
    adapter: str | None = None

    @property
    def name(self) -> str:
        return self.adapter or self.runner.name


class Directory:
    def __init__(self, runners: Sequence[Runner]) -> None:
        self.runners = list(runners)  # with those that have been removed

    def served(self, serves: Serves = lambda _: True) -> Iterator[Served]:
        """The models, of which the first is the default, and then their adapters."""
        runners = [runner for runner in self.runners if not served_model_of(runner).is_removed and serves(runner)]
        yield from map(Served, runners)
        for runner in runners:
            for adapter in served_model_of(runner).adapter_names:
                yield Served(runner, adapter)

    def find(self, name: str, serves: Serves = lambda _: True) -> Served | None:
        return next((each for each in self.served(serves) if each.name == name), None)
