"""Workloads for any OpenAI-compatible server.

Prompts are new on every run, so nothing is cached from the last, and sampled, so no greedy loop can be guessed.
Their lengths are always the same.
"""

import asyncio
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TextIO

import click

from bentobelt.cli.client import Client, Json, connect
from bentobelt.errors import BentobeltError

# Each is one token in the vocabularies of SmolLM2 and GPT-2.
WORDS = """river stone window garden paper market road light music table winter summer village island forest letter
bridge doctor morning evening picture animal answer reason color number engine ocean mountain street kitchen
teacher history science flower season castle train metal glass cloud field horse bread coffee""".split()  # noqa: SIM905
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "stream_options": {"include_usage": True}}
SMALL_MODEL_WORKLOADS = ("solo", "chat", "burst", "prefix", "stall", "schema")
LARGE_MODEL_WORKLOADS = ("one", "four", "sixteen", "read")  # shorter, for billions of weights on a CPU
READ_TOKENS = 1000
RECORDS: tuple[Json, ...] = (
    {"name": {"type": "string", "maxLength": 24}, "age": {"type": "integer", "minimum": 0, "maximum": 120}},
    {"city": {"type": "string", "maxLength": 24}, "is_capital": {"type": "boolean"}},
    {"sentiment": {"enum": ["positive", "negative", "neutral"]}, "reason": {"type": "string", "maxLength": 40}},
    {"tags": {"type": "array", "items": {"enum": ["news", "sport", "art"]}, "minItems": 2, "maxItems": 4}},
)


@dataclass
class Ask:
    """One request, and what came of it."""

    body: Json
    delay: float = 0
    sent: float = 0
    arrivals: list[float] = field(default_factory=list)
    text: str = ""
    usage: Json | None = None


class Workload(NamedTuple):
    users: int
    asks: list[Ask]  # which the users share out
    turns: int = 1  # a user takes this many at a time, and sends them one after another


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def completion(prompt: str, tokens: int, delay: float = 0) -> Ask:
    return Ask({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}, delay)


def extraction(properties: Json) -> Ask:
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    response_format = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    messages = [{"role": "user", "content": f"Describe as JSON: {words(16)}"}]
    return Ask({"messages": messages, "max_tokens": 96, "response_format": response_format})


def conversation(history: str, turns: int) -> Iterator[Ask]:
    """Each answer comes back in other words, as it does when a template drops its reasoning."""
    for _ in range(turns):
        history += f" {words(100)}"
        yield completion(history, 24)
        history += f" {words(12)}"


def plans() -> dict[str, Workload]:
    length = random.Random(0).randint
    prefix = words(1000)
    streams = [completion(words(16), 192) for _ in range(4)]
    long_prompt = completion(words(2000), 4, delay=0.5)
    return {
        "solo": Workload(1, [completion(words(32), 128) for _ in range(3)]),
        "chat": Workload(16, [completion(words(length(32, 224)), length(32, 128)) for _ in range(48)]),
        "burst": Workload(256, [completion(words(16), 48) for _ in range(256)]),
        "prefix": Workload(16, [completion(f"{prefix} {words(16)}", 32) for _ in range(32)]),
        "stall": Workload(5, [*streams, long_prompt]),
        "schema": Workload(16, [extraction(RECORDS[index % 4]) for index in range(48)]),
        "one": Workload(1, [completion(words(32), 64) for _ in range(2)]),
        "four": Workload(4, [completion(words(32), 64) for _ in range(4)]),
        "sixteen": Workload(16, [completion(words(64), 48) for _ in range(16)]),
        "read": Workload(1, [completion(words(READ_TOKENS), 2)]),
        "agents": Workload(4, [ask for _ in range(4) for ask in conversation(prefix, turns=4)], turns=4),
    }


async def _send(client: Client, model: str, ask: Ask) -> None:
    await asyncio.sleep(ask.delay)
    ask.sent = time.perf_counter()
    route = "/v1/chat/completions" if "messages" in ask.body else "/v1/completions"
    async for delta in client.stream(route, {"model": model, **SAMPLING, **ask.body}):
        if delta.text or delta.reasoning:
            ask.arrivals.append(time.perf_counter())
            ask.text += delta.text
        if delta.usage:
            ask.usage = delta.usage
    got = ask.usage["completion_tokens"] if ask.usage else None
    if ask.body.get("ignore_eos") and got != ask.body["max_tokens"]:
        raise BentobeltError(f"asked for {ask.body['max_tokens']} tokens with ignore_eos, and got {got}")


async def load(client: Client, model: str, users: int, asks: list[Ask], seconds: float, turns: int = 1) -> float:
    """Returns the seconds taken."""
    started = time.perf_counter()
    pending = (asks[first : first + turns] for first in range(0, len(asks), turns))

    async def user() -> None:
        for ask in itertools.chain.from_iterable(pending):
            await _send(client, model, ask)

    tasks = [asyncio.create_task(user()) for _ in range(users)]
    try:
        with suppress(TimeoutError):
            await asyncio.wait_for(asyncio.gather(*tasks), seconds)
    finally:
        for task in tasks:
            task.cancel()
    return time.perf_counter() - started


async def measure(
    url: str, name: str, model: str | None = None, api_key: str | None = None, seconds: float = 900
) -> Json:
    async with connect(url, api_key) as client:
        model = model or await client.first_model()
        warm_up = [completion(words(16), 8) for _ in range(4)]
        await load(client, model, len(warm_up), warm_up, seconds)
        workload = plans()[name]
        taken = await load(client, model, workload.users, workload.asks, seconds, workload.turns)
    return _figures(name, workload.asks, taken)


def _figures(name: str, asks: list[Ask], seconds: float) -> Json:
    finished = [ask for ask in asks if ask.usage is not None]
    valid = [ask for ask in asks if _is_json(ask.text)]
    tokens = sum(_token_count(ask) for ask in asks)
    first_token_times = [ask.arrivals[0] - ask.sent for ask in asks if ask.arrivals]
    gaps = []
    for ask in asks:
        gaps += [later - earlier for earlier, later in itertools.pairwise(ask.arrivals)]
    return {
        "workload": name,
        "finished": f"{len(finished)}/{len(asks)}",
        "seconds": round(seconds, 2),
        "tokens_per_s": round(tokens / seconds, 1),
        "median_first_token_ms": _milliseconds(statistics.median, first_token_times),
        "worst_first_token_ms": _milliseconds(max, first_token_times),
        "median_gap_ms": _milliseconds(statistics.median, gaps),
        "worst_gap_ms": _milliseconds(max, gaps),
        "valid_json": len(valid) if name == "schema" else None,
    }


def _token_count(ask: Ask) -> int:
    """In a request that was cut short, each piece of text counts as one token."""
    return ask.usage["completion_tokens"] if ask.usage else len(ask.arrivals)


def _milliseconds(statistic: Callable[[list[float]], float], seconds: list[float]) -> int | None:
    return round(1000 * statistic(seconds)) if seconds else None


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(json.loads(text), dict)
    return False


def report(workloads: Sequence[str], url: str, json_file: TextIO | None, **options: Any) -> None:
    json_has_stdout = json_file is not None and json_file.name == "<stdout>"
    rows: list[Json] = []
    for name in workloads or SMALL_MODEL_WORKLOADS:
        row = asyncio.run(measure(url, name, **options))
        if not rows:
            click.echo("  ".join(row.keys()), err=json_has_stdout)
        click.echo(_table_line(row), err=json_has_stdout)
        rows.append(row)
    if json_file:
        json_file.write(json.dumps(rows, indent=2) + "\n")


def _table_line(row: Json) -> str:
    cells = []
    for heading, value in row.items():
        text = "-" if value is None else str(value)
        cells.append(text.rjust(len(heading)))
    return "  ".join(cells)
