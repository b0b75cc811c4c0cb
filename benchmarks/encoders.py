"""An embedder in process beside ONNX Runtime's int8: MiniLM, or another model with its own ONNX file."""

import argparse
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
PEER = "ONNX Runtime, int8"
ROUNDS = 3
ONNX_BATCH = 2  # the fastest of 1 to 64

Embed = Callable[[list[str]], Any]


def mixed_texts(count: int = 512, most_words: int = 160) -> list[str]:
    """Passages of 5 words or more from the manual."""
    words = " ".join(page.read_text("utf-8") for page in sorted(servers.ROOT.glob("docs/*.md"))).split()
    chance = random.Random(0)
    starts = [chance.randrange(len(words) - most_words) for _ in range(count)]
    return [" ".join(words[start : start + chance.randint(5, most_words)]) for start in starts]


def onnx_embedder(file: str, tokenizer: Any, longest: int) -> Embed:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(file, options)

    def embed(texts: list[str]) -> Any:
        encoded = tokenizer(texts, truncation=True, max_length=longest)
        order = np.argsort([len(tokens) for tokens in encoded["input_ids"]])
        vectors = {}
        for rows in np.array_split(order, max(1, len(order) // ONNX_BATCH)):
            inputs = {name: [column[row] for row in rows] for name, column in encoded.items()}
            inputs = {name: np.array(column) for name, column in tokenizer.pad(inputs).items()}
            (states,) = session.run(None, inputs)
            vectors |= dict(zip(rows, (states * inputs["attention_mask"][..., None]).sum(1), strict=True))
        return [vectors[row] for row in range(len(texts))]

    return embed


def race(title: str, embedders: dict[str, Embed], calls: list[list[str]], reference: Any) -> None:
    expected = reference.encode([text for texts in calls for text in texts], normalize_embeddings=True)
    rates: dict[str, list[float]] = {name: [] for name in embedders}
    worst = {}
    for _ in range(ROUNDS):
        for name, embed in embedders.items():
            time.sleep(0.3)  # until the last one's threads have stopped spinning
            started = time.perf_counter()
            vectors = np.array([vector for texts in calls for vector in embed(texts)], np.float64)
            rates[name].append(len(vectors) / (time.perf_counter() - started))
            worst[name] = ((vectors * expected).sum(1) / np.linalg.norm(vectors, axis=1)).min()
    print(title)
    for name, each in rates.items():
        ratio = statistics.median(np.array(each) / rates[PEER])
        print(f"  {name}: {statistics.median(each):.0f} texts/s, ratio {ratio:.2f}, worst cosine {worst[name]:.6f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MINILM, help="one that pools by the mean")
    parser.add_argument("--onnx", help="its file from onnxruntime's quantize_dynamic")
    parser.add_argument("--texts", type=int, default=512)
    arguments = parser.parse_args()
    print(ceiling.cpu())
    file = arguments.onnx or hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model_quantized.onnx")
    reference = SentenceTransformer(arguments.model, device="cpu")
    model = bentobelt.Model(arguments.model, arguments.model, "embedding")
    runners = [
        bentobelt.Runner(Embedding, init={"model": model}, settings=bentobelt.Settings(dtype=dtype))
        for dtype in ("auto", "int8")
    ]
    with runners[0] as default, runners[1] as int8:
        embedders = {
            PEER: onnx_embedder(file, reference.tokenizer, reference.max_seq_length or 512),
            "bentobelt, auto": lambda texts: [row["embedding"] for row in default.embed.run(texts, truncate=True)],
            "bentobelt, int8": lambda texts: [row["embedding"] for row in int8.embed.run(texts, truncate=True)],
        }
        passages = mixed_texts(arguments.texts)
        race("Queries, one at a time", embedders, [[text] for text in mixed_texts(arguments.texts, 16)], reference)
        race("Passages, one at a time", embedders, [[text] for text in passages[: len(passages) // 2]], reference)
        race("Passages, all in one call", embedders, [passages], reference)


if __name__ == "__main__":
    main()
