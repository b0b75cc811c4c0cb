"""A turn as a list of blocks, as the Responses and Messages APIs both have it."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Literal

from pydantic_core import to_json

from bentobelt.api.writer import Writer
from bentobelt.conversation.events import Arguments, CallEnd, CallStart, Event, Reasoning, Text
from bentobelt.engine.messages import Output, Request
from bentobelt.generation.completion import new_id
from bentobelt.serving.http import replies

Json = dict[str, Any]
Kind = Literal["reasoning", "text", "call"]


def encoded(body: Json) -> bytes:
    return to_json(body, inf_nan_mode="null")  # a schema that is echoed may have held 1e999


@dataclass
class Block:
    """A call's `text` is its arguments."""

    index: int
    kind: Kind
    id: str
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    is_open: bool = True
    is_cut_short: bool = False

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockWriter(Writer):
    """For one choice. A subclass says which events tell of each step, and each has a `type`."""

    id_prefixes: dict[Kind, str]

    def __init__(self, requests: list[Request]) -> None:
        self.requests = requests
        self.blocks: list[Block] = []
        self.prompt_tokens = len(requests[0].prompt)
        self.output_tokens = 0
        self.latest = Output(requests[0])
        self._has_begun = False

    @abstractmethod
    def beginning(self) -> list[Json]: ...

    @abstractmethod
    def opening(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def growth(self, block: Block, text: str) -> list[Json]: ...

    @abstractmethod
    def closing(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def ending(self) -> list[Json]: ...

    def encode(self, event: Json) -> bytes:
        return replies.event(encoded(event), event["type"])

    def events(self, index: int, output: Output) -> list[bytes]:
        return [self.encode(event) for event in self._steps(output)]

    def collect(self, index: int, output: Output) -> None:
        for _ in self._steps(output):
            pass

    def _steps(self, output: Output) -> Iterator[Json]:
        self.latest = output
        self.output_tokens += len(output.tokens)
        if not self._has_begun:
            self._has_begun = True
            yield from self.beginning()
        for event in output.events:
            yield from self._follow(event)
        if output.finish:
            if all(block.kind == "reasoning" for block in self.blocks) and output.finish == "stop":
                yield from self._open("text")  # an empty answer is still one
            yield from self._close(is_cut_short=output.finish == "length" or self._is_in("call"))
            yield from self.ending()

    def _follow(self, event: Event) -> Iterator[Json]:
        match event:
            case CallStart(name):
                yield from self._open("call", name)
            case CallEnd():
                yield from self._close()
            case Arguments(text):
                yield from self._grow("call", text)
            case Reasoning(text):
                yield from self._grow("reasoning", text)
            case Text(text):
                yield from self._grow("text", text)

    def _is_in(self, kind: Kind) -> bool:
        return bool(self.blocks) and self.blocks[-1].is_open and self.blocks[-1].kind == kind

    def _open(self, kind: Kind, name: str = "") -> Iterator[Json]:
        yield from self._close()
        self.blocks.append(Block(len(self.blocks), kind, new_id(self.id_prefixes[kind]), name))
        yield from self.opening(self.blocks[-1])

    def _grow(self, kind: Kind, text: str) -> Iterator[Json]:
        if not self._is_in(kind):
            yield from self._open(kind)
        self.blocks[-1].pieces.append(text)
        yield from self.growth(self.blocks[-1], text)

    def _close(self, is_cut_short: bool = False) -> Iterator[Json]:
        if self.blocks and self.blocks[-1].is_open:
            block = self.blocks[-1]
            block.is_open = False
            block.is_cut_short = is_cut_short
            yield from self.closing(block)
