"""How far each precision's predictions are from those of transformers in float32, beside llama.cpp's.

python -m benchmarks.precision TEXT... --gguf FILE... --llama-perplexity PATH --unrounded FILE

As in `llama-perplexity`, a text is cut into chunks, and the second half of each is scored.
"""

import argparse
import re
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import ceiling, servers
from bentobelt.kernels.batch import Span, block_tables
from bentobelt.loading.loader import LoadOptions, load
from bentobelt.machine import cores

CHUNK = 512
SCORED = slice(CHUNK // 2, CHUNK - 1)
Texts = dict[Path, list[list[int]]]  # each one's chunks
Predictions = dict[Path, torch.Tensor]  # log probabilities


class Score(NamedTuple):
    divergence: float
    same_best: float

    def __str__(self) -> str:
        return f"KL {self.divergence:.2g}, same best token {self.same_best:.1%}"


def read_texts(model: str, files: list[Path], max_chunks: int) -> Texts:
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = {}
    for file in files:
        tokens = tokenizer.encode(file.read_text())
        starts = range(0, len(tokens) - CHUNK + 1, CHUNK)[:max_chunks]
        texts[file] = [tokens[start : start + CHUNK] for start in starts]
    return texts


def reference(model: str, texts: Texts) -> Predictions:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    return {
        file: torch.cat([network(torch.tensor([chunk])).logits[0, SCORED].log_softmax(1) for chunk in chunks])
        for file, chunks in texts.items()
    }


def ours(model: str, texts: Texts, dtype: str = "auto", cache_dtype: str = "auto") -> Predictions:
    options = LoadOptions(dtype=dtype, cache_dtype=cache_dtype, threads=cores(), cache_tokens=2 * CHUNK)
    decoder = load(model, options).decoder

    def predict(chunk: list[int]) -> torch.Tensor:
        return decoder.forward([Span(0, chunk, 0, block_tables(decoder, range(CHUNK // decoder.block_size)), CHUNK)])[
            SCORED
        ].log_softmax(1)

    return {file: torch.cat([predict(chunk) for chunk in chunks]) for file, chunks in texts.items()}


def score(found: Predictions, exact: Predictions) -> dict[Path, Score]:
    scores = {}
    for file, expected in exact.items():
        divergence = (expected.exp() * (expected - found[file])).sum(1).mean()
        same_best = (found[file].argmax(1) == expected.argmax(1)).float().mean()
        scores[file] = Score(float(divergence), float(same_best))
    return scores


def llama_scores(options: argparse.Namespace, texts: Texts) -> dict[str, dict[Path, Score]]:
    """By GGUF file. llama.cpp's reference is its own run of the unrounded file."""
    scores: dict[str, dict[Path, Score]] = {gguf: {} for gguf in options.gguf}
    for file, chunks in texts.items():
        with tempfile.TemporaryDirectory() as folder:
            command = [options.llama_perplexity, "-f", str(file), "-c", str(CHUNK), "-t", str(cores())]
            command += ["--chunks", str(len(chunks)), "--kl-divergence-base", f"{folder}/logits"]
            subprocess.run([*command, "-m", options.unrounded], check=True, capture_output=True)
            for gguf in options.gguf:
                printed = subprocess.check_output([*command, "-m", gguf, "--kl-divergence"], stderr=subprocess.STDOUT)
                divergence, percent = re.findall(rb"(?:Mean +KLD|Same top p): +([\d.]+)", printed)
                scores[gguf][file] = Score(float(divergence), float(percent) / 100)
    return scores


def show(name: str, scores: dict[Path, Score]) -> None:
    print(f"{name}: " + " | ".join(f"{file.name}: {each}" for file, each in scores.items()), flush=True)


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="each of 1,024 tokens or more")
    parser.add_argument("--model", default=servers.SMOLLM)
    parser.add_argument("--dtypes", nargs="*", default=["auto", "int8", "int4"])
    parser.add_argument("--chunks", type=int, default=3, help="of each text, at most")
    parser.add_argument("--gguf", nargs="*", default=[], help="quantized files of the model")
    parser.add_argument("--llama-perplexity", help="llama.cpp's program")
    parser.add_argument("--unrounded", help="the model as a GGUF file of 16 bits")
    options = parser.parse_args()
    if bool(options.llama_perplexity) != bool(options.unrounded):
        parser.error("--llama-perplexity and --unrounded go together")
    return options


@torch.inference_mode()
def main() -> None:
    options = parse_options()
    print(f"{options.model} on {ceiling.cpu()}")
    texts = read_texts(options.model, options.texts, options.chunks)
    exact = reference(options.model, texts)
    for dtype in options.dtypes:
        show(dtype, score(ours(options.model, texts, dtype), exact))
    show("auto, with an int8 KV cache", score(ours(options.model, texts, cache_dtype="int8"), exact))
    for gguf in options.gguf:
        found = ours(gguf, texts)
        show(gguf, score(found, exact))
        show(f"{gguf}, from its own dequantized weights", score(found, ours(gguf, texts, "float32")))
    if options.llama_perplexity:
        for gguf, scores in llama_scores(options, texts).items():
            show(f"llama.cpp, {gguf}", scores)


if __name__ == "__main__":
    main()
