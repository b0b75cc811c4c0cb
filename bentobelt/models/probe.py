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
from bentobelt.kernels.pytorch.backend import TorchKernels
from bentobelt.machine import cache_folder
from bentobelt.models import families, tuned
from bentobelt.models.description import Description
from bentobelt.models.interface import Decoder, Unsupported
from bentobelt.models.plain import FEEDS, PlainDecoder

PATHS = ("tuned", "paged", "plain")
CAPACITY = Capacity(cache_tokens=384, context=128, step_tokens=128, sequences=3)
STEPS = ((19, 3, 0), (17, 1, 9), (1, 1, 12), (1, 1, 1), (3, 1, 1))  # tokens of three sequences in each step
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.02, torch.bfloat16: 0.1}  # shares of the largest logit
DECIDING_PACKAGES = ("kernels", "models")  # an edit to their sources may change a verdict

MakeKernels = Callable[[Description], Kernels]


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
    done = [0] * len(texts)
    pieces: list[list[torch.Tensor]] = [[] for _ in texts]
    for counts in STEPS:
        spans = {}
        for index, count in enumerate(counts):
            if count:
                start = done[index]
                blocks = range(index, CAPACITY.cache_tokens // decoder.block_size, len(texts))
                sequence = -1 - index  # no request has a negative number
                spans[index] = Span(sequence, texts[index][start : start + count], start, blocks, logit_count=count)
                done[index] += count
        logits = decoder.forward(list(spans.values()))
        sizes = [span.logit_count for span in spans.values()]
        for index, piece in zip(spans, logits.split_with_sizes(sizes), strict=True):
            pieces[index].append(piece.to("cpu", copy=True))
    return torch.cat([torch.cat(own) for own in pieces])


@torch.inference_mode()
def reference_logits(model: Any) -> torch.Tensor:
    """The same logits by transformers, a whole prompt at a time."""
    pieces = []
    for text in prompts():
        output = model(torch.tensor([text], device=model.device))
        pieces.append(output.logits[0].float().cpu())
    return torch.cat(pieces)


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


def choose(config: Any, make_kernels: MakeKernels, hardware: str) -> Verdict:
    """The verdict is cached, under everything that could change it. One that may be down to chance is not."""
    file = _verdict_file(config, hardware)
    with suppress(OSError, ValueError, TypeError):
        cached = Verdict(**json.loads(file.read_bytes()))
        if cached.path in PATHS and cached.feed in (None, *FEEDS):
            return cached
    verdict = _try_paths(config, make_kernels)
    if not verdict.by_chance:
        with suppress(OSError):
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_text(json.dumps(asdict(verdict)))
    return verdict


def choose_feed(model: Any) -> str:
    expected = reference_logits(model)
    for feed in FEEDS:
        objection = disagreement(partial(PlainDecoder, model, feed), expected, model.dtype)
        if objection is None:
            return feed
    raise Unsupported(f"it does not behave as a causal language model: token by token, {objection}")


def _verdict_file(config: Any, hardware: str) -> Path:
    digest = hashlib.sha256()
    root = Path(__file__).parents[1]
    for package in DECIDING_PACKAGES:
        for source in sorted((root / package).rglob("*.py")):
            digest.update(source.read_bytes())
    for fact in (config.to_json_string(use_diff=False), version("transformers"), version("torch"), hardware):
        digest.update(fact.encode())
    return cache_folder() / "verdicts" / f"{digest.hexdigest()[:32]}.json"


def _try_paths(config: Any, make_kernels: MakeKernels) -> Verdict:
    from bentobelt.models import miniature, paged

    def tuned_decoder() -> Decoder:
        families.check(config)  # the miniature is never quantized
        description = families.describe(model.config)
        return tuned.TunedDecoder(description, model.state_dict(), make_kernels(description), CAPACITY.context)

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
        objection = disagreement(make, expected)
        if objection is None:
            reasons.append("its logits agree with transformers")
            return Verdict(path, "; ".join(reasons), by_chance=by_chance)
        reasons.append(f"not {path}, as {objection}")
        by_chance |= objection.by_chance
    feed = None
    with suppress(Unsupported):  # a deep random recurrence can be chaotic, so only the real model is refused
        feed = choose_feed(miniature.build(config))
    return Verdict("plain", "; ".join(reasons), feed, by_chance=by_chance or feed != FEEDS[0])
