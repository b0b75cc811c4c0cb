"""Choosing a model's path by trying each against transformers itself.

The trial runs on a miniature in float32. On the real weights, 16-bit noise would hide a wrong RoPE scaling,
and a reference copy would double the memory.
"""

import hashlib
import json
import random
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from bentobelt.errors import brief
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Capacity, Kernels
from bentobelt.kernels.reference import TorchKernels
from bentobelt.machine import cache_folder
from bentobelt.models import tuned
from bentobelt.models.interface import Decoder, Unsupported
from bentobelt.models.plain import FEEDS, PlainDecoder

PATHS = ("tuned", "paged", "plain")
CAPACITY = Capacity(cache_tokens=384, context=128, step_tokens=128, sequences=3)
STEPS = ((19, 3, 0), (17, 1, 9), (1, 1, 12), (1, 1, 1), (3, 1, 1))  # tokens of three sequences in each step
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.02, torch.bfloat16: 0.1}  # shares of the largest logit


@dataclass(frozen=True)
class Verdict:
    path: str
    reason: str
    feed: str | None = None  # on the plain path; None if it is still to be tried on the real model
    by_chance: bool = False


@dataclass(frozen=True)
class Objection:
    reason: str
    by_chance: bool = False  # an exception, such as for want of memory or threads, may not come again

    def __str__(self) -> str:
        return self.reason


def prompts() -> list[list[int]]:
    chance = random.Random(0)
    return [chance.choices(range(3, 48), k=sum(counts)) for counts in zip(*STEPS, strict=True)]


def mixed_logits(decoder: Decoder) -> torch.Tensor:
    """Logits for every token of `prompts`, computed in uneven chunks, side by side, in interleaved blocks."""
    texts = prompts()
    rows: list[list[torch.Tensor]] = [[] for _ in texts]
    for counts in STEPS:
        spans = []
        for index, count in enumerate(counts):
            start = sum(map(len, rows[index]))
            blocks = range(index, CAPACITY.cache_tokens // decoder.block_size, len(texts))
            spans += [Span(-1 - index, texts[index][start : start + count], start, blocks, count)] if count else []
        for span, logits in zip(
            spans, decoder.forward(spans).split_with_sizes([each.logit_rows for each in spans]), strict=True
        ):
            rows[-1 - span.sequence].append(logits.to("cpu", copy=True))
    return torch.cat([logits for row in rows for logits in row])


@torch.inference_mode()
def reference_logits(model: Any) -> torch.Tensor:
    return torch.cat([model(torch.tensor([text], device=model.device)).logits[0].float().cpu() for text in prompts()])


def disagreement(
    make: Callable[[], Decoder], expected: torch.Tensor, dtype: torch.dtype = torch.float32
) -> Objection | None:
    """Why this decoder will not do, if it will not."""
    try:
        error = float((mixed_logits(make()) - expected).abs().max())
    except Unsupported as refusal:
        return Objection(str(refusal))
    except Exception as failure:
        return Objection(f"it fails with {brief(failure)}", by_chance=True)
    if error <= TOLERANCES[dtype] * float(expected.abs().max()):
        return None
    return Objection(f"its logits are off by {error:.2g}")


def choose(config: Any, kernels: Callable[[], Kernels], hardware: str) -> Verdict:
    """The verdict is cached, under everything that could change it. One that may be down to chance is not."""
    sources = b"".join(file.read_bytes() for file in sorted(Path(__file__).parents[1].glob("[km]*/**/*.py")))
    facts = config.to_json_string(use_diff=False) + version("transformers") + version("torch") + hardware
    file = cache_folder() / "verdicts" / f"{hashlib.sha256(sources + facts.encode()).hexdigest()[:32]}.json"
    with suppress(OSError, ValueError, TypeError):
        cached = Verdict(**json.loads(file.read_bytes()))
        if cached.path in PATHS and cached.feed in (None, *FEEDS):
            return cached
    verdict = _try_paths(config, kernels)
    if not verdict.by_chance:
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(asdict(verdict)))
    return verdict


def choose_feed(model: Any) -> str:
    expected = reference_logits(model)
    for feed in FEEDS:
        if not (objection := disagreement(partial(PlainDecoder, model, feed), expected, model.dtype)):
            return feed
    raise Unsupported(f"it does not behave as a causal language model: token by token, {objection}")


def _try_paths(config: Any, kernels: Callable[[], Kernels]) -> Verdict:
    from bentobelt.models import miniature, paged

    def tuned_decoder() -> Decoder:
        tuned.check(config)
        return tuned.TunedDecoder(model.config, model.state_dict().get, kernels(), CAPACITY.context)

    def paged_decoder() -> Decoder:
        return paged.PagedDecoder(model, TorchKernels(torch.float32, CAPACITY, torch.device("cpu")))

    try:
        model = miniature.build(config)
    except Unsupported as error:
        return Verdict("plain", str(error), by_chance=True)
    expected = reference_logits(model)
    reasons: list[str] = []
    by_chance = False
    for path, make in (("tuned", tuned_decoder), ("paged", paged_decoder)):
        if not (objection := disagreement(make, expected)):
            return Verdict(path, "; ".join([*reasons, "its logits agree with transformers"]), by_chance=by_chance)
        reasons.append(f"not {path}, as {objection}")
        by_chance |= objection.by_chance
    feed = None
    with suppress(Unsupported):  # a deep random recurrence can be chaotic, so only the real model is refused
        feed = choose_feed(miniature.build(config))
    return Verdict("plain", "; ".join(reasons), feed, by_chance or feed != FEEDS[0])
