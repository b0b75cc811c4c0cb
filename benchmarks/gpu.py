"""The engine on a GPU, beside transformers and the card's own limits. Weights are random, so it needs no network."""

import math
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from adaptive_batching.tokens.limits import Limits
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.loop import Engine
from bentobelt.engine.messages import Request
from bentobelt.engine.speculation.speculator import Speculator
from bentobelt.errors import brief
from bentobelt.graph.program import WeightCounts
from bentobelt.loading.loader import LoadedModel, LoadOptions, load
from bentobelt.loading.weight_sizes import rounded_bytes
from bentobelt.machine import cores

ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}
CONTEXT = 32768
CUT_LAYERS = 4
MAX_CUT_PROMPTS = 2048  # tokens
BITS = {"auto": 16, "int8": 8, "int4": 4}
TOP_K = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}
TOP_P = {"temperature": 0.8, "top_k": 0, "top_p": 0.95}
LIMITS = Limits(max_running=256, step_tokens=8192)


@dataclass(frozen=True)
class Workload:
    name: str
    users: int
    length: int  # of each prompt
    count: int  # of tokens generated
    sampling: dict[str, Any]


WORKLOADS = [
    Workload("one user", 1, 32, 128, TOP_K),
    Workload("16 users", 16, 128, 128, TOP_K),
    Workload("256 users", 256, 16, 48, TOP_K),
    Workload("256 users, top_p alone", 256, 16, 48, TOP_P),
    Workload("8 long prompts", 8, 1900, 64, TOP_K),
    Workload("one long context", 1, 30000, 256, TOP_K),
]


@dataclass(frozen=True)
class Card:
    bytes_per_s: float
    operations_per_s: float

    @classmethod
    def measured(cls, device: str, size: int) -> "Card":
        square = torch.randn(size, size, device=device, dtype=torch.bfloat16)
        large = square.repeat(8, 1)
        copying = _best_seconds(large.clone)
        multiplying = _best_seconds(lambda: square @ square)
        return cls(2 * large.nbytes / copying, 2 * size**3 / multiplying)

    def least_seconds(self, config: LlamaConfig, weights: WeightCounts, bits: int, work: Workload) -> float:
        """The prompts take their arithmetic. Each later step takes that or its reading, whichever is longer."""
        weight_bytes = 2 * sum(weights) if bits == 16 else rounded_bytes(weights, bits)
        layers = config.num_hidden_layers
        token_bytes = 2 * 2 * layers * config.num_key_value_heads * config.head_dim
        attending = 2 * layers * config.hidden_size * work.length**2
        prompts = work.users * (2 * weights.layers * work.length + attending) / self.operations_per_s
        reading = (weight_bytes + work.users * (work.length + work.count / 2) * token_bytes) / self.bytes_per_s
        arithmetic = 2 * (weights.layers + weights.tables) * work.users / self.operations_per_s
        return float(max(prompts, weight_bytes / self.bytes_per_s) + (work.count - 1) * max(reading, arithmetic))


def _best_seconds(work: Callable[[], torch.Tensor]) -> float:
    times = []
    for _ in range(5):
        started = time.perf_counter()
        work()[0, 0].item()
        times.append(time.perf_counter() - started)
    return min(times)


def ours(engine: Engine, prompts: torch.Tensor, count: int, sampling: dict[str, Any]) -> None:
    for prompt in prompts.tolist():
        engine.add(Request(prompt, count, SamplingParams(**sampling)))
    while engine.seconds_until_work() < math.inf:
        for output in engine.step().outputs:
            output.checked()


def theirs(model: Any, prompts: torch.Tensor, count: int, sampling: dict[str, Any]) -> None:
    lengths = {"min_new_tokens": count, "max_new_tokens": count}
    model.generate(prompts.to(model.device), do_sample=True, pad_token_id=0, **lengths, **sampling).cpu()


def seconds(run: Callable[..., None], work: Workload, vocabulary: int) -> float:
    fresh = partial(torch.randint, vocabulary, (work.users, work.length))
    run(fresh(), 4, work.sampling)
    started = time.perf_counter()
    run(fresh(), work.count, work.sampling)
    return time.perf_counter() - started


def main(device: str = "cuda", tiny: bool = False) -> None:
    shape = {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": CONTEXT}
    config = LlamaConfig(**TINY if tiny else ONE_BILLION, **shape, tie_word_embeddings=True)
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tables = config.vocab_size * config.hidden_size
    weights = WeightCounts(model.num_parameters() - tables, tables)
    tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))  # rounding reads a sample
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        options = LoadOptions(torch.device(device), cache_tokens=65536, step_tokens=8192, sequences=256)
        loaded = {dtype: load(folder, replace(options, dtype=dtype)) for dtype in BITS}
        cut = load(folder, replace(options, dtype="int8", cpu_layers=CUT_LAYERS, threads=cores()))

    def engine(of: LoadedModel, speculator: Speculator | None = None) -> Engine:
        made = Engine(of, tokenizer, LIMITS, speculator=speculator)
        made.warm_up()
        return made

    card = Card.measured(device, 64 if tiny else 8192)
    name = torch.cuda.get_device_name() if device == "cuda" else device
    print(f"{name}: {card.bytes_per_s / 1e9:.0f} GB/s, {card.operations_per_s / 1e12:.0f} trillion operations a second")
    plain = loaded["auto"]
    for work in [Workload("tiny", 2, 8, 8, TOP_K)] if tiny else WORKLOADS:
        timed = partial(seconds, work=work, vocabulary=config.vocab_size)
        tokens = work.users * work.count
        print(f"{work.name}: transformers {tokens / timed(partial(theirs, model)):.0f} tokens/s")
        variants = {dtype: (bits, partial(engine, loaded[dtype])) for dtype, bits in BITS.items()}
        variants["auto, steps not overlapped"] = (16, partial(engine, replace(plain, feed=None)))
        variants["auto, with speculation"] = (16, partial(engine, plain, Speculator()))
        if work.users * work.length <= MAX_CUT_PROMPTS:
            variants[f"int8, {CUT_LAYERS} layers in RAM"] = (8, partial(engine, cut))
        for label, (bits, make) in variants.items():
            try:
                taken = timed(partial(ours, make()))
            except Exception as error:
                print(f"  {label} failed: {brief(error)}")
                continue
            share = card.least_seconds(config, weights, bits, work) / taken
            print(f"  {label}: {tokens / taken:.0f} tokens/s, {share:.0%} of the card's limit")


if __name__ == "__main__":
    main()
