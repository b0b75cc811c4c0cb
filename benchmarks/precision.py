"""The error of each dtype's logits against transformers in float32, on prose, code and a chat turn.

python -m benchmarks.precision [MODEL]
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import ceiling, servers
from bentobelt.kernels.batch import Span
from bentobelt.machine import cores
from bentobelt.models.loading import LoadOptions, load

TOKENS = 256  # of each text


def reference(model: str, dtype: torch.dtype, texts: list[list[int]]) -> torch.Tensor:
    network = AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return torch.cat([network(torch.tensor([text])).logits[0].float() for text in texts])


def ours(model: str, dtype: str, texts: list[list[int]]) -> torch.Tensor:
    decoder = load(model, LoadOptions(dtype=dtype, threads=cores(), cache_tokens=2 * TOKENS)).decoder
    blocks = range(TOKENS // decoder.block_size)
    return torch.cat([decoder.forward([Span(0, text, 0, blocks, len(text))]).clone() for text in texts])


def sample_texts(model: str) -> list[list[int]]:
    tokenizer = AutoTokenizer.from_pretrained(model)
    prose = " ".join((servers.ROOT / "LICENSE").read_text().split())
    code = (servers.ROOT / "adaptive_batching/tokens/blocks.py").read_text()
    page = (servers.ROOT / "docs/scheduling.md").read_text()
    turn = tokenizer.apply_chat_template([{"role": "user", "content": page}], tokenize=False)
    return [tokenizer.encode(text)[:TOKENS] for text in (prose, code, turn)]


@torch.inference_mode()
def main(model: str = servers.SMOLLM) -> None:
    texts = sample_texts(model)
    exact = reference(model, torch.float32, texts)
    results = {dtype: ours(model, dtype, texts) for dtype in ("int16", "bfloat16", "float16")}
    results["transformers' bfloat16"] = reference(model, torch.bfloat16, texts)
    print(f"{model} on {ceiling.cpu()}")
    for name, logits in results.items():
        error = (logits - exact).abs()
        same = (logits.argmax(1) == exact.argmax(1)).float().mean()
        print(f"{name}: mean {error.mean():.3f}, worst {error.max():.2f}, same best token {same:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
