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


@torch.inference_mode()
def main(model: str = servers.SMOLLM) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    prose, code, page = (
        (servers.ROOT / name).read_text()
        for name in ("LICENSE", "adaptive_batching/tokens/blocks.py", "docs/scheduling.md")
    )
    turn = tokenizer.apply_chat_template([{"role": "user", "content": page}], tokenize=False)
    texts = [tokenizer.encode(text)[:TOKENS] for text in (" ".join(prose.split()), code, turn)]
    exact = reference(model, torch.float32, texts)
    results = {dtype: ours(model, dtype, texts) for dtype in ("int16", "bfloat16", "float16")}
    print(f"{model} on {ceiling.cpu()}")
    for name, logits in (results | {"transformers' bfloat16": reference(model, torch.bfloat16, texts)}).items():
        error, same = (logits - exact).abs(), (logits.argmax(1) == exact.argmax(1)).float().mean()
        print(f"{name}: mean {error.mean():.3f}, worst {error.max():.2f}, same best token {same:.1%}")


if __name__ == "__main__":
    main(*sys.argv[1:])
