"""What a language model's features cost: the time of each, over that of the plainest way to the same tokens.

python -m benchmarks.features [--model MODEL] [NAME...]   # only those whose names have one of these words
"""

import argparse
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks import adapters, ceiling, servers
from benchmarks.overheads import ENDLESS
from bentobelt import LLM
from bentobelt.cli.bench import words

Json = dict[str, Any]
Case = tuple[str, Callable[[], object], Callable[[], object]]  # its name, a run of it, and one of its limit

ROUNDS = 3
USERS = 16
TOKENS = 48
TOOLS = 40
TURNS = 40
FIELDS = 200
ADAPTERS = 32
OFFLINE_PROMPTS = 256
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
FIXED = {"max_tokens": TOKENS, "ignore_eos": True, **SAMPLING}
numbers = itertools.count()


def post(url: str, route: str, body: Json) -> bytes:
    request = urllib.request.Request(url + route, json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request, timeout=600) as reply:
        return bytes(reply.read())


def together(url: str, route: str, body: Callable[[], Json], users: int = USERS) -> None:
    with ThreadPoolExecutor(users) as threads:
        list(threads.map(partial(post, url, route), [body() for _ in range(users)]))


def question() -> list[Json]:
    return [{"role": "user", "content": words(16)}]


def record(fields: int) -> Json:
    """Its names are new each time, so no grammar is found in a cache."""
    kinds = [{"type": "string"}, {"type": "integer"}, {"enum": [words(1), "none"]}]
    names = [f"field_{next(numbers)}" for _ in range(fields)]
    properties = {name: {"description": words(6), **kind} for name, kind in zip(names, itertools.cycle(kinds))}
    return {"type": "object", "properties": properties, "required": names, "additionalProperties": False}


def as_format(schema: Json) -> Json:
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "record", "schema": schema}}}


def decoding(url: str) -> Iterator[Case]:
    def chat(users: int = USERS, **options: Any) -> Callable[[], None]:
        return partial(together, url, CHAT, lambda: {"messages": question(), **FIXED, **options}, users)

    endless = as_format({"type": "object", "properties": {"text": ENDLESS}, "required": ["text"]})
    tools = [{"type": "function", "function": {"name": f"f{n}", "parameters": record(3)}} for n in range(2)]
    for users in (1, USERS):
        for name, options in {
            "a stream": {"stream": True},
            "logprobs": {"logprobs": True},
            "20 top_logprobs": {"logprobs": True, "top_logprobs": 20},
            "top_p alone": {"top_k": 0},
            "temperature alone": {"top_k": 0, "top_p": 1},
            "penalties": {"repetition_penalty": 1.1, "frequency_penalty": 0.5},
            "1,000 biases": {"logit_bias": dict.fromkeys(map(str, range(1000, 2000)), -1)},
            "a schema": {"ignore_eos": False, **endless},
        }.items():
            yield f"{name}, {users} at once", chat(users, **options), chat(users)
    unforced = chat(tools=tools, tool_choice="none", ignore_eos=False)
    yield f"tools, {USERS} at once", chat(tools=tools, ignore_eos=False), unforced
    yield f"n of {USERS}", chat(1, n=USERS), chat()
    to_adapters = iter(lambda: f"adapter{next(numbers) % ADAPTERS}", None)
    adapted = partial(
        together, url, CHAT, lambda: {"messages": question(), "model": next(to_adapters), **FIXED}, ADAPTERS
    )
    yield f"{ADAPTERS} adapters at once", adapted, chat(ADAPTERS)


def reading(url: str) -> Iterator[Case]:
    def once(route: str, body: Callable[[], Json]) -> Callable[[], None]:
        return partial(together, url, route, lambda: {"max_tokens": 1, **body()}, 1)

    scored = once(TEXT, lambda: {"prompt": words(1000), "echo": True, "logprobs": 1})
    yield "echo with logprobs, of 1,000 tokens", scored, once(TEXT, lambda: {"prompt": words(1000)})
    with_schema = once(CHAT, lambda: {"messages": question(), **as_format(record(FIELDS))})
    yield (
        f"the first token of a new schema of {FIELDS} fields",
        with_schema,
        once(CHAT, lambda: {"messages": question()}),
    )


def long_chat(url: str) -> Iterator[Case]:
    """All but its last message is in the prefix cache, as in an agent's next turn."""
    functions = [{"name": f"tool_{n}", "description": words(8), "parameters": record(2)} for n in range(TOOLS)]
    tools = [{"type": "function", "function": each} for each in functions]
    history = [{"role": role, "content": words(12)} for _ in range(TURNS) for role in ("user", "assistant")]
    tokens = json.loads(post(url, "/tokenize", {"messages": history + question(), "tools": tools}))["tokens"]
    bodies: dict[str, Callable[[], Json]] = {
        CHAT: lambda: {"messages": history + question(), "tools": tools, "max_tokens": 1},
        "/v1/responses": lambda: {
            "input": history + question(),
            "tools": [{"type": "function", **each} for each in functions],
            "max_output_tokens": 1,
        },
        "/v1/messages": lambda: {
            "messages": history + question(),
            "tools": [
                {"name": f["name"], "description": f["description"], "input_schema": f["parameters"]} for f in functions
            ],
            "max_tokens": 1,
        },
    }

    def as_ids() -> Json:
        return {"prompt": [*tokens[:-24], *[1000 + next(numbers) % 1000] * 24], "max_tokens": 1}

    for route, body in bodies.items():
        name = f"a turn of a chat of {len(tokens):,} tokens with {TOOLS} tools, by {route}"
        yield name, partial(together, url, route, body, 1), partial(together, url, TEXT, as_ids, 1)


def offline(url: str, model: str, folder: Path) -> Iterator[Case]:
    def prompts() -> list[str]:
        return [words(16) for _ in range(OFFLINE_PROMPTS)]

    def batch() -> None:
        source = folder / f"{next(numbers)}.jsonl"
        lines = [
            {"custom_id": str(n), "url": TEXT, "body": {"prompt": each, **FIXED}} for n, each in enumerate(prompts())
        ]
        source.write_text("".join(json.dumps(line) + "\n" for line in lines))
        command = [
            str(Path(sys.executable).with_name("bentobelt")),
            "batch",
            str(source),
            "-o",
            f"{source}.out",
            "--url",
            url,
        ]
        subprocess.run(command, check=True, capture_output=True)

    with LLM(model, speculation="off") as llm:

        def in_process() -> None:
            llm.generate(prompts(), progress=False, **FIXED)

        many = partial(together, url, TEXT, lambda: {"prompt": words(16), **FIXED}, OFFLINE_PROMPTS)
        yield f"{OFFLINE_PROMPTS} requests, over LLM.generate", many, in_process
        yield "bentobelt batch, over LLM.generate", batch, in_process


def seconds(run: Callable[[], object]) -> float:
    started = time.perf_counter()
    run()
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--model", default=servers.SMOLLM)
    options = parser.parse_args()
    print(f"{options.model} on {ceiling.cpu()}")
    with tempfile.TemporaryDirectory() as folder:
        located = json.dumps(adapters.write_adapters(options.model, Path(folder), ADAPTERS))
        settings = {"BENTOBELT_MODEL": options.model, "BENTOBELT_SPECULATION": "off", "BENTOBELT_ADAPTERS": located}
        with servers.bentoml(**settings) as server:
            url = server.url
            cases = itertools.chain(
                decoding(url), reading(url), long_chat(url), offline(url, options.model, Path(folder))
            )
            for name, *runs in cases:
                if options.names and not any(word in name for word in options.names):
                    continue
                rounds = [[seconds(run) for run in runs] for _ in range(1 + ROUNDS)][1:]
                own, limit = map(statistics.median, zip(*rounds, strict=True))
                print(f"{name}: {own * 1000:.0f} ms over {limit * 1000:.0f}, {own / limit:.2f}", flush=True)


if __name__ == "__main__":
    main()
