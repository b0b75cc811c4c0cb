"""Six workloads for any OpenAI-compatible server.

Prompts are new on every run, so nothing is cached from the last, and sampled, so no greedy loop can be guessed.
Their lengths are always the same.
"""

import asyncio
import itertools
import json
import random
import statistics
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TextIO

import click

from bentobelt.cli.client import Client, Json, connect
from bentobelt.errors import BentobeltError

# Each is one token in the vocabularies of SmolLM2 and GPT-2.
WORDS = """river stone window garden paper market road light music table winter summer village island forest letter
bridge doctor morning evening picture animal answer reason color number engine ocean mountain street kitchen
teacher history science flower season castle train metal glass cloud field horse bread coffee""".split()  # noqa: SIM905
SAMPLING = {"temperature": 0.8, "top_p": 0.95, "top_k": 40, "stream_options": {"include_usage": True}}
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


def words(count: int) -> str:
    return " ".join(random.choices(WORDS, k=count))


def completion(prompt: str, tokens: int, delay: float = 0) -> Ask:
    return Ask({"prompt": prompt, "max_tokens": tokens, "ignore_eos": True}, delay)


def extraction(properties: Json) -> Ask:
    schema = {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}
    shape = {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}
    return Ask(
        {
            "messages": [{"role": "user", "content": f"Describe as JSON: {words(16)}"}],
            "max_tokens": 96,
            "response_format": shape,
        }
    )


def plans() -> dict[str, tuple[int, list[Ask]]]:
    """For each, how many users there are, and the requests that they share out."""
    length, shared = random.Random(0).randint, words(1000)
    return {
        "solo": (1, [completion(words(32), 128) for _ in range(3)]),
        "chat": (16, [completion(words(length(32, 224)), length(32, 128)) for _ in range(48)]),
        "burst": (256, [completion(words(16), 48) for _ in range(256)]),
        "prefix": (16, [completion(f"{shared} {words(16)}", 32) for _ in range(32)]),
        "stall": (5, [*(completion(words(16), 192) for _ in range(4)), completion(words(2000), 4, delay=0.5)]),
        "schema": (16, [extraction(RECORDS[index % 4]) for index in range(48)]),
    }


async def load(client: Client, model: str, users: int, asks: list[Ask], seconds: float) -> float:
    """Returns the seconds taken."""
    pending, started = iter(asks), time.perf_counter()

    async def user() -> None:
        for ask in pending:
            await asyncio.sleep(ask.delay)
            ask.sent = time.perf_counter()
            route = "/v1/chat/completions" if "messages" in ask.body else "/v1/completions"
            async for text, event in client.stream(route, {"model": model, **SAMPLING, **ask.body}):
                ask.arrivals += [time.perf_counter()] * bool(text)
                ask.text, ask.usage = ask.text + text, event.get("usage") or ask.usage
            got = ask.usage and ask.usage["completion_tokens"]
            if ask.body.get("ignore_eos") and got != ask.body["max_tokens"]:
                raise BentobeltError(f"asked for {ask.body['max_tokens']} tokens with ignore_eos, and got {got}")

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
    """In a request that was cut short, each piece of text counts as one token."""
    async with connect(url, api_key) as client:
        model = model or await client.first_model()
        await load(client, model, 4, [completion(words(16), 8) for _ in range(4)], seconds)
        users, asks = plans()[name]
        taken = await load(client, model, users, asks, seconds)
    tokens = sum(ask.usage["completion_tokens"] if ask.usage else len(ask.arrivals) for ask in asks)
    firsts = sorted(ask.arrivals[0] - ask.sent for ask in asks if ask.arrivals)
    gaps = sorted(later - earlier for ask in asks for earlier, later in itertools.pairwise(ask.arrivals))
    return {
        "workload": name,
        "finished": f"{sum(ask.usage is not None for ask in asks)}/{len(asks)}",
        "seconds": round(taken, 2),
        "tokens_per_s": round(tokens / taken, 1),
        "median_first_token_ms": round(1000 * statistics.median(firsts)) if firsts else None,
        "worst_first_token_ms": round(1000 * firsts[-1]) if firsts else None,
        "median_gap_ms": round(1000 * statistics.median(gaps)) if gaps else None,
        "worst_gap_ms": round(1000 * gaps[-1]) if gaps else None,
        "valid_json": sum(_is_json(ask.text) for ask in asks) if name == "schema" else None,
    }


def _is_json(text: str) -> bool:
    with suppress(ValueError):
        return isinstance(json.loads(text), dict)
    return False


def report(workloads: Sequence[str], url: str, json_file: TextIO | None, **options: Any) -> None:
    rows: list[Json] = []
    for name in workloads or plans():
        rows.append(row := asyncio.run(measure(url, name, **options)))
        for cells in ([row.keys()] if len(rows) == 1 else []) + [row.values()]:
            line = "  ".join(
                str("-" if cell is None else cell).rjust(len(key)) for key, cell in zip(row, cells, strict=True)
            )
            click.echo(line, err=json_file is not None and json_file.name == "<stdout>")
    if json_file:
        json_file.write(json.dumps(rows, indent=2) + "\n")
