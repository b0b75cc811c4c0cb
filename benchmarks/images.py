"""Images in chat, beside llama.cpp. Give it llama-server, and SmolVLM-256M's Q8_0 file with its mmproj beside it."""

import argparse
import base64
import contextlib
import io
import itertools
import json
import statistics
import time
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import httpx
import numpy as np
import PIL.Image

from benchmarks import ceiling, servers
from bentobelt.machine import cores

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PEER = "llama.cpp"
USERS = 4
TOKENS = 32
seeds = itertools.count()


class Answer(NamedTuple):
    first_token_seconds: float
    prompt_tokens: int


def new_image(size: tuple[int, int]) -> str:
    """No cache has seen it."""
    coarse = np.random.default_rng(next(seeds)).integers(0, 256, (24, 32, 3), np.uint8)
    PIL.Image.fromarray(coarse).resize(size, PIL.Image.Resampling.BICUBIC).save(file := io.BytesIO(), "JPEG")
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def ask(server: servers.Server, image: str, question: str, tokens: int) -> Answer:
    content = [{"type": "image_url", "image_url": {"url": image}}, {"type": "text", "text": question}]
    body = {"messages": [{"role": "user", "content": content}], "max_tokens": tokens, "temperature": 0}
    body |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    started = time.perf_counter()
    first = 0.0
    with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body, timeout=600, trust_env=False) as reply:
        for line in reply.raise_for_status().iter_lines():
            if line.startswith("data: {"):
                chunk = json.loads(line.removeprefix("data: "))
                if any(choice["delta"].get("content") for choice in chunk["choices"]):
                    first = first or time.perf_counter() - started
    return Answer(first, chunk["usage"]["prompt_tokens"])


def measure(server: servers.Server, size: tuple[int, int]) -> dict[str, float]:
    image = new_image(size)
    first = ask(server, image, "What does this picture show?", 2)
    second = ask(server, image, "Which colour is there most of?", 2)
    images = [new_image(size) for _ in range(USERS)]
    started = time.perf_counter()
    with ThreadPoolExecutor(USERS) as pool:
        list(pool.map(lambda each: ask(server, each, "Describe this picture.", TOKENS), images))
    return {
        "four users": time.perf_counter() - started,
        "first token": first.first_token_seconds,
        "second question": second.first_token_seconds,
        "prompt tokens": first.prompt_tokens,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("llama_server")
    parser.add_argument("file", type=Path)
    parser.add_argument("--size", type=int, nargs=2, default=(1024, 768), help="of the images, in pixels")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(ceiling.cpu())
    projector = next(arguments.file.parent.glob("mmproj*.gguf"))
    peer = [arguments.llama_server, "-m", str(arguments.file), "--mmproj", str(projector), "-t", str(cores())]
    starts = {
        PEER: servers.running([*peer, "-np", str(USERS), "-c", "8192"], ready="/health"),
        "the same files": servers.bentoml(BENTOBELT_MODEL=arguments.file),
        "int8": servers.bentoml(BENTOBELT_MODEL=SMOLVLM, BENTOBELT_DTYPE="int8"),
    }
    found: dict[str, list[dict[str, float]]] = defaultdict(list)
    with contextlib.ExitStack() as stack:
        started = {name: stack.enter_context(start) for name, start in starts.items()}
        for _, (name, server) in itertools.product(range(arguments.rounds), started.items()):
            found[name].append(measure(server, tuple(arguments.size)))
    medians = {
        name: {key: statistics.median(each[key] for each in own) for key in own[0]} for name, own in found.items()
    }
    for name, own in medians.items():
        figures = [f"{key} {own[key]:.3f} s (lead {medians[PEER][key] / own[key]:.2f})" for key in list(own)[:3]]
        print(f"{name}: {', '.join(figures)}, {own['prompt tokens']:.0f} prompt tokens")


if __name__ == "__main__":
    main()
