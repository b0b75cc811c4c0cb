"""Holding a decoder's logits against those that it should give."""

import inspect
import itertools
import random
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
from numpy.typing import NDArray

from bentobelt import families
from bentobelt.errors import Unsupported, brief
from bentobelt.hf.plain import FEEDS, PlainDecoder
from bentobelt.kernels.batch import EncoderInput, Span, StateSlots, block_tables
from bentobelt.kernels.interface import Capacity, Decoder
from bentobelt.loading.encoder_decoder import EncoderDecoder, EncoderFacts

Steps = tuple[tuple[int, ...], ...]

CAPACITY = Capacity(cache_tokens=384, context=128, step_tokens=128, sequences=3, state_slots=6)
STEPS = ((19, 3, 0), (17, 1, 9), (1, 1, 12), (1, 1, 1), (3, 1, 1))  # tokens of three sequences in each step
LONG_STEPS = ((77, 3, 0), (1, 1, 9), (1, 1, 1), (3, 1, 1))  # past a GPU's first tile of queries, and of positions
TOLERANCES = {torch.float32: 2e-4, torch.float16: 0.02, torch.bfloat16: 0.1}  # shares of the largest logit


@dataclass(frozen=True)
class Objection:
    reason: str
    by_chance: bool = False  # an exception, such as for want of memory or threads, may not come again

    def __str__(self) -> str:
        return self.reason


@dataclass(frozen=True)
class ProbeResult:
    """How a model is to be run."""

    path: Literal["tuned", "paged", "plain"]
    reason: str
    feed: str | None = None  # on the plain path; None if it is still to be tried on the real model
    against_products: str | None = None  # why its modules cannot run on our products, if they cannot
    by_chance: bool = False  # another try may give another result


def prompts(steps: Steps = STEPS) -> list[list[int]]:
    chance = random.Random(0)
    return [chance.choices(range(3, 48), k=sum(counts)) for counts in zip(*steps, strict=True)]


def sample_sources(facts: EncoderFacts) -> list[NDArray[Any]]:
    """For each of `prompts`."""
    return [facts.sample(text[:-33:-1]) for text in prompts()]


def mixed_logits(decoder: Decoder, steps: Steps = STEPS) -> torch.Tensor:
    """Logits for every token of `prompts`, computed in uneven chunks, side by side, in interleaved blocks."""
    texts = prompts(steps)
    done = [0] * len(texts)
    pieces: list[list[torch.Tensor]] = [[] for _ in texts]
    tables = [range(index, CAPACITY.cache_tokens // decoder.block_size, len(texts)) for index in range(len(texts))]
    sources: list[EncoderInput | None] = [None] * len(texts)
    offsets = [0] * len(texts)
    if isinstance(decoder, EncoderDecoder):
        for index, source in enumerate(map(decoder.facts.input_of, sample_sources(decoder.facts))):
            sources[index] = source
            offsets[index] = offset = source.positions(decoder.block_size)
            for start, stop in itertools.pairwise(range(0, offset + 1, offset // (1 + index % 2))):
                decoder.forward([Span(-1 - index, [0] * (stop - start), start, [tables[index]], 0, source=source)])
    for counts in steps:
        spans = {}
        for index, count in enumerate(counts):
            if count:
                start = done[index]
                sequence = -1 - index  # no request has a negative number
                own = block_tables(decoder, tables[index], start)
                states = StateSlots.in_turn(index, len(pieces[index]), start + count)
                spans[index] = Span(
                    sequence,
                    texts[index][start : start + count],
                    offsets[index] + start,
                    own,
                    count,
                    None,
                    states,
                    sources[index],
                )
                done[index] += count
        logits = decoder.forward(list(spans.values()))
        sizes = [span.logit_count for span in spans.values()]
        for index, piece in zip(spans, logits.split_with_sizes(sizes), strict=True):
            pieces[index].append(piece.to("cpu", copy=True))
    return torch.cat([torch.cat(own) for own in pieces])


@torch.inference_mode()
def reference_logits(model: Any) -> torch.Tensor:
    """The same logits by transformers, a whole prompt at a time."""
    no_cache = {"use_cache": False} if "use_cache" in inspect.signature(model.forward).parameters else {}
    pieces = []
    facts = EncoderFacts.of(families.record(model.config)) if families.is_encoder_decoder(model.config) else None
    for index, text in enumerate(prompts()):
        tokens = torch.tensor([text], device=model.device)
        if facts:
            source = torch.from_numpy(sample_sources(facts)[index])[None]
            output = model(source.mT if facts.mel_bins else source.long(), decoder_input_ids=tokens, **no_cache)
        else:
            output = model(tokens, **no_cache)
        pieces.append(output.logits[0].float().cpu())
    return torch.cat(pieces)


def check_logits(decoder: Decoder, expected: torch.Tensor, dtype: torch.dtype, steps: Steps = STEPS) -> None:
    error = float((mixed_logits(decoder, steps) - expected).abs().max())
    if not error <= TOLERANCES[dtype] * float(expected.abs().max()):
        raise Unsupported(f"its logits are off by {error:.2g}")


def disagreement(
    make: Callable[[], Decoder], expected: torch.Tensor, dtype: torch.dtype = torch.float32
) -> Objection | None:
    """Why this decoder will not do, if it will not."""
    try:
        check_logits(make(), expected, dtype)
    except Unsupported as refusal:
        return Objection(str(refusal))
    except Exception as failure:
        return Objection(f"it fails with {brief(failure)}", by_chance=True)
    return None


def choose_feed(model: Any, dtype: torch.dtype) -> str:
    """The best way to continue its cache that gives the same logits, within the noise of `dtype`."""
    expected = reference_logits(model)
    for feed in FEEDS:
        objection = disagreement(partial(PlainDecoder, model, feed), expected, dtype)
        if objection is None:
            return feed
    raise Unsupported(f"it does not behave as a causal language model: token by token, {objection}")
