"""The engine beside transformers' batched `generate` on a GPU, with random weights, so with no network."""

import math
import tempfile
import time
from collections.abc import Callable
from functools import partial

import torch
from tokenizers import Tokenizer, models
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

from adaptive_batching.tokens.limits import Limits
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.loop import Engine
from bentobelt.engine.messages import Request
from bentobelt.models.loading import LoadOptions, load

ONE_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
TINY = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1, "vocab_size": 256}
DTYPES = ("auto", "int8", "int4")
SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95}


def main(device: str = "cuda", tiny: bool = False) -> None:
    config = LlamaConfig(
        **TINY if tiny else ONE_BILLION, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True
    )
    with torch.device(device):
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    tokenizer = Tokenizer(models.BPE({chr(code): code for code in range(128)}, []))  # rounding reads a sample
    engines = {}
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        for dtype in DTYPES:
            options = LoadOptions(torch.device(device), dtype, cache_tokens=65536, step_tokens=8192, sequences=256)
            engines[dtype] = Engine(load(folder, options), tokenizer, Limits(max_running=256, step_tokens=8192))

    def ours(engine: Engine, prompts: torch.Tensor, count: int) -> None:
        for prompt in prompts.tolist():
            engine.add(Request(prompt, count, SamplingParams(**SAMPLING)))
        while engine.seconds_until_work() < math.inf:
            if error := next((output.error for output in engine.step().outputs if output.error), None):
                raise error

    def theirs(prompts: torch.Tensor, count: int) -> None:
        lengths = {"min_new_tokens": count, "max_new_tokens": count}
        model.generate(prompts.to(device), do_sample=True, pad_token_id=0, **lengths, **SAMPLING).cpu()

    def rate(run: Callable[[torch.Tensor, int], None], users: int, length: int, count: int) -> float:
        fresh = partial(torch.randint, config.vocab_size, (users, length))
        run(fresh(), 4)
        started = time.perf_counter()
        run(fresh(), count)
        return users * count / (time.perf_counter() - started)

    print(torch.cuda.get_device_name() if device == "cuda" else device)
    for shape in [(2, 8, 8)] if tiny else [(1, 32, 128), (16, 128, 128), (256, 16, 48), (8, 1900, 64)]:
        other = rate(theirs, *shape)
        print(f"users, tokens in and out {shape}: transformers {other:.0f} tokens/s")
        for dtype, engine in engines.items():
            mine = rate(partial(ours, engine), *shape)
            print(f"  {dtype}: {mine:.0f} tokens/s, ratio {mine / other:.2f}")


if __name__ == "__main__":
    main()
