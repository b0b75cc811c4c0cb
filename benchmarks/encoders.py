"""MiniLM in process beside ONNX Runtime's int8."""

import random
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer

import bentobelt
from benchmarks import ceiling, servers
from bentobelt.machine import cores
from runners.embedding import Embedding

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = 512
ROUNDS = 3
ONNX_BATCH = 2  # the fastest of 1 to 64


def mixed_texts() -> list[str]:
    """Passages of 5 to 160 words from the manual."""
    words = " ".join(page.read_text("utf-8") for page in sorted(servers.ROOT.glob("docs/*.md"))).split()
    chance = random.Random(0)
    starts = [chance.randrange(len(words) - 160) for _ in range(TEXTS)]
    return [" ".join(words[start : start + chance.randint(5, 160)]) for start in starts]


def onnx_embedder(tokenizer: Any, batch_size: int = ONNX_BATCH) -> Callable[[list[str]], Any]:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    file = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    session = onnxruntime.InferenceSession(file, options)

    def embed(texts: list[str]) -> Any:
        encoded = tokenizer(texts, truncation=True, max_length=256)
        order = np.argsort([len(tokens) for tokens in encoded["input_ids"]])
        vectors = np.empty((len(texts), 384), np.float32)
        for rows in np.array_split(order, len(order) // batch_size):
            inputs = tokenizer.pad({name: [column[row] for row in rows] for name, column in encoded.items()})
            inputs = {name: np.array(column) for name, column in inputs.items()}
            (states,) = session.run(None, inputs)
            vectors[rows] = (states * inputs["attention_mask"][..., None]).sum(1)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def in_process() -> None:
    texts = mixed_texts()
    reference = SentenceTransformer(MINILM, device="cpu")
    expected = reference.encode(texts)
    model = bentobelt.Model(MINILM, MINILM, "embedding")
    runners = [
        bentobelt.Runner(Embedding, init={"model": model}, settings=bentobelt.Settings(dtype=dtype))
        for dtype in ("auto", "int8")
    ]
    with runners[0] as default, runners[1] as int8:
        embedders = {
            "ONNX Runtime, int8": onnx_embedder(reference.tokenizer),
            "bentobelt, auto": lambda texts: [row["embedding"] for row in default.embed.run(texts, truncate=True)],
            "bentobelt, int8": lambda texts: [row["embedding"] for row in int8.embed.run(texts, truncate=True)],
        }
        rates: dict[str, list[float]] = {name: [] for name in embedders}
        worst = {}
        for _ in range(ROUNDS):
            for name, embed in embedders.items():
                started = time.perf_counter()
                vectors = embed(texts)
                rates[name].append(len(texts) / (time.perf_counter() - started))
                worst[name] = (np.array(vectors, np.float64) * expected).sum(1).min()
    for name, each in rates.items():
        ratio = statistics.median(np.array(each) / rates["ONNX Runtime, int8"])
        print(f"{name}: {statistics.median(each):.0f} texts/s, ratio {ratio:.2f}, worst cosine {worst[name]:.6f}")


def main() -> None:
    print(ceiling.cpu())
    in_process()


if __name__ == "__main__":
    main()
