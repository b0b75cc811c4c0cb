"""One user's speed on real prompts, with speculative decoding and without.

python -m benchmarks.speculation QUESTIONS

QUESTIONS is `data/spec_bench/question.jsonl` of Spec-Bench (Xia and others, 2024).
"""

import argparse
import asyncio
import colorsys
import fnmatch
import inspect
import json
import shlex
import string
from pathlib import Path

from benchmarks import ceiling, servers
from benchmarks.quantized import MODEL
from bentobelt.cli import bench
from bentobelt.cli.client import connect

CATEGORIES = {"summary": "summarization", "math": "math_reasoning", "chat": "writing"}
PROMPTS_EACH = 4
ANSWER_TOKENS = 128
TO_EDIT = (colorsys.rgb_to_yiq, fnmatch.fnmatchcase, shlex.join, string.capwords)


def prompts(questions: Path) -> dict[str, list[str]]:
    """The first few of some categories, and requests to edit code."""
    rows = [json.loads(line) for line in questions.read_text("utf-8").splitlines()]
    edit = "Repeat this code, but with the function named `convert`.\n\n"
    found = {"edit": [edit + inspect.getsource(function) for function in TO_EDIT]}
    for kind, category in CATEGORIES.items():
        found[kind] = [row["turns"][0] for row in rows if row["category"] == category][:PROMPTS_EACH]
    return found


async def answer(url: str, texts: list[str], temperature: float) -> tuple[float, list[str]]:
    """Tokens/s after each answer's first token, and the answers."""
    options = {"max_tokens": ANSWER_TOKENS, "temperature": temperature, "seed": 0}
    asks = [bench.Ask({"messages": [{"role": "user", "content": text}], **options}) for text in texts]
    async with connect(url, None) as client:
        await bench.load(client, await client.first_model(), 1, asks, seconds=900)
    tokens = sum(ask.usage["completion_tokens"] - 1 for ask in asks if ask.usage)
    return tokens / sum(ask.arrivals[-1] - ask.arrivals[0] for ask in asks), [ask.text for ask in asks]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("questions", type=Path)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="auto")
    parser.add_argument("--draft-model", default="")
    parser.add_argument("--temperature", type=float, default=0)
    options = parser.parse_args()
    shared = {"BENTOBELT_MODEL": options.model, "BENTOBELT_DTYPE": options.dtype}
    print(f"{options.model} at dtype {options.dtype}, on {ceiling.cpu()}. Tokens/s with speculation, and without:")
    with (
        servers.bentoml(**shared, BENTOBELT_SPECULATION="auto", BENTOBELT_DRAFT_MODEL=options.draft_model) as drafting,
        servers.bentoml(**shared, BENTOBELT_SPECULATION="off") as plain,
    ):
        for kind, texts in prompts(options.questions).items():
            fast, answers = asyncio.run(answer(drafting.url, texts, options.temperature))
            slow, expected = asyncio.run(answer(plain.url, texts, options.temperature))
            sameness = "the same" if answers == expected else "DIFFERENT"
            print(f"{kind}: {fast:.1f}, {slow:.1f}, ratio {fast / slow:.2f}, {sameness} answers", flush=True)


if __name__ == "__main__":
    main()
