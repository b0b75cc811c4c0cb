"""What a draft head (MTP) gains at each rate of acceptance, on a model of Qwen3.5-2B's sizes.

python -m benchmarks.draft_head FOLDER   # where the model is written, 5 GB

Its weights are random, but are arranged so that the model and its head both favour the token after the last by number.
The temperature then decides how often that token is sampled, and so how often a draft is right.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoTokenizer

from benchmarks import ceiling, servers
from bentobelt import LLM, families
from bentobelt.loading.backends import random_weights

SHAPE = {
    "vocab_size": 248320,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "linear_num_value_heads": 16,
    "mtp_num_hidden_layers": 1,
    "dtype": "bfloat16",
}
LAYERS_SHARE = 0.01  # of each layer's result, so that the embedding stays most of the hidden state
TEMPERATURES = (0, 5.5, 7.5, 10, 13, 18, 40)
ROUNDS = 3
ANSWER_TOKENS = 96
PROMPT_TOKENS = 1000


def write_model(folder: Path) -> None:
    config = AutoConfig.for_model("qwen3_5_text", architectures=["Qwen3_5ForCausalLM"], **SHAPE)
    programs = families.record_with_head(config)
    assert programs
    weights = {}
    for program in programs:
        weights |= {name: weight.bfloat16() for name, weight in random_weights(program).items()}
    for name, weight in weights.items():
        weight *= LAYERS_SHARE if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")) else 1
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"].roll(1, 0)
    weights["model.embed_tokens.weight"] *= config.hidden_size**0.5
    weights["mtp.fc.weight"] = torch.eye(config.hidden_size, 2 * config.hidden_size, dtype=torch.bfloat16)
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(servers.SMOLLM).save_pretrained(folder)
    save_file(weights, folder / "model.safetensors")


def run(llm: LLM, prompts: list[list[int]], temperature: float, tokens: int) -> tuple[float, list[list[int]]]:
    """A new salt keeps earlier prompts and answers from being looked up."""
    options = {"temperature": temperature, "top_k": 20, "top_p": 1, "seed": prompts[0][0], "ignore_eos": True}
    started = time.perf_counter()
    results = llm.generate(prompts, progress=False, max_tokens=tokens, cache_salt=str(started), **options)
    return time.perf_counter() - started, [result.tokens for result in results]


def compare(llms: list[LLM], firsts: Iterator[int], users: int, temperature: float, length: int, tokens: int) -> str:
    ratios, hits = [], []
    for _ in range(ROUNDS):
        prompts = [[next(firsts)] * length for _ in range(users)]
        (drafting, answers), (plain, expected) = (run(llm, prompts, temperature, tokens) for llm in llms)
        assert answers == expected
        ratios.append(plain / drafting)
        hits += [after == before + 1 for answer in answers for before, after in itertools.pairwise(answer)]
    speed = f"{statistics.median(ratios):.2f} ({min(ratios):.2f}-{max(ratios):.2f})"
    return f"{statistics.mean(hits):.0%} of the head's guesses are right, and the speed is {speed} of that without it"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--dtype", default="int4")
    options = parser.parse_args()
    if not (options.folder / "model.safetensors").exists():
        write_model(options.folder)
    print(f"dtype {options.dtype}, on {ceiling.cpu()}")
    firsts = itertools.count(1000, 200)
    shared = {"model": options.folder, "dtype": options.dtype, "kv_cache_tokens": 8192, "state_slots": 96}
    with LLM(speculation="auto", **shared) as drafting, LLM(speculation="off", **shared) as plain:
        llms = [drafting, plain]
        for temperature in TEMPERATURES:
            print("one user:", compare(llms, firsts, 1, temperature, 1, ANSWER_TOKENS), flush=True)
        for users in (4, 16):
            print(f"{users} users:", compare(llms, firsts, users, TEMPERATURES[2], 1, ANSWER_TOKENS // 2), flush=True)
        print("a long prompt:", compare(llms, firsts, 1, 0, PROMPT_TOKENS, 2))


if __name__ == "__main__":
    main()
