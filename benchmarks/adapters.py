"""What LoRA costs: python -m benchmarks.adapters [MODEL [DTYPE [ROUNDS]]]

16 users ask the base model on a server with no adapters, then on one that has eight, and then those eight, two users
each. The adapters are random, of rank 16, and on every linear layer. Speculation is off, since its gain varies with
the text.
"""

import asyncio
import json
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks import servers
from bentobelt.cli import bench
from bentobelt.cli.client import connect

ADAPTERS = 8
RANK = 16
USERS = 16
PROMPT_WORDS = 32
OUTPUT_TOKENS = 96


def write_adapters(model: str, folder: Path, count: int = ADAPTERS) -> dict[str, str]:
    with torch.device("meta"):
        network = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(model))
    layers = {name: each for name, each in network.model.named_modules() if isinstance(each, torch.nn.Linear)}
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK, "base_model_name_or_path": model}
    torch.manual_seed(0)
    locations = {}
    for number in range(count):
        tensors = {}
        for name, layer in layers.items():
            tensors[f"base_model.model.model.{name}.lora_A.weight"] = torch.randn(RANK, layer.in_features) / 50
            tensors[f"base_model.model.model.{name}.lora_B.weight"] = torch.randn(layer.out_features, RANK) / 50
        own = folder / f"adapter{number}"
        own.mkdir()
        save_file(tensors, own / "adapter_model.safetensors")
        (own / "adapter_config.json").write_text(json.dumps(config))
        locations[own.name] = str(own)
    return locations


async def tokens_per_second(url: str, models: list[str]) -> float:
    async with connect(url, None) as client:
        loads = []
        for model in models:
            asks = [bench.completion(bench.words(PROMPT_WORDS), OUTPUT_TOKENS) for _ in range(USERS // len(models))]
            loads.append(bench.load(client, model, len(asks), asks, seconds=900))
        return USERS * OUTPUT_TOKENS / max(await asyncio.gather(*loads))


def main(model: str = servers.SMOLLM, dtype: str = "auto", rounds: str = "9") -> None:
    settings = {"BENTOBELT_MODEL": model, "BENTOBELT_DTYPE": dtype, "BENTOBELT_SPECULATION": "off"}
    with tempfile.TemporaryDirectory() as folder:
        adapters = write_adapters(model, Path(folder))
        with (
            servers.bentoml(**settings) as plain,
            servers.bentoml(**settings, BENTOBELT_ADAPTERS=json.dumps(adapters)) as adapted,
        ):
            sides = [
                ("no adapters", plain.url, [model]),
                ("the base, beside adapters", adapted.url, [model]),
                ("eight adapters", adapted.url, list(adapters)),
            ]
            speeds = defaultdict(list)
            for number in range(int(rounds)):
                for name, url, models in sides[number % 3 :] + sides[: number % 3]:
                    speeds[name].append(asyncio.run(tokens_per_second(url, models)))
    for name, own in speeds.items():
        ratios = [speed / base for speed, base in zip(own, speeds["no adapters"], strict=True)]
        spread = f"{min(ratios):.2f} to {max(ratios):.2f}"
        print(f"{name}: {statistics.median(own):.1f} tokens/s, ratio {statistics.median(ratios):.2f} ({spread})")


if __name__ == "__main__":
    main(*sys.argv[1:])
