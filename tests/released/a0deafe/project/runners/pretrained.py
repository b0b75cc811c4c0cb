"""Loading a transformers model for a Runnable."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated, Any

from pydantic import Field

import bentobelt

Text = Annotated[str, Field(max_length=2**17)]
FEW = Field(max_length=2048, fail_fast=True)
SAMPLE = (  # from which int8 learns how large each layer's inputs are
    "Where does the 7:45 ferry stop? It calls at two islands, and a ticket costs $12.50. I loved the trip, but the "
    "coffee was awful! Cells turn sugar into energy. `for row in rows: total += row.price` Le pont est fermé "
    "jusqu'à mardi. Der Vertrag endet am 3. März. 明日は雨が降るでしょう。 Shares fell after the court's ruling."
)


def by_length(characters: Callable[[Any], int] = len, max_size: int = 64) -> bentobelt.Batching:
    """Batches of rows that are about as long. Characters stand in for tokens: they cost nothing to count."""

    def length(row: Any) -> int:
        count = characters(row)
        return min(count, 2048) + count // 64 + 8  # the model reads only the start, but the tokenizer reads it all

    return bentobelt.Batching(max_size=max_size, length=length, max_padded=32768)


@contextmanager
def refusing(model: bentobelt.Model) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError, ImportError) as error:
        reason = str(error).strip().splitlines()[0]
        raise bentobelt.StartupError(f"cannot load {model.name!r} for {model.task}: {reason}") from error


def require(module: str, extra: str, model: bentobelt.Model) -> None:
    if importlib.util.find_spec(module) is None:
        raise bentobelt.StartupError(
            f"{model.name!r} needs the module {module}: pip install '/path/to/bentobelt[{extra}]'"
        )


def load_part(runnable: bentobelt.Runnable, model: bentobelt.Model, kind: str) -> Any:
    """A config, a tokenizer or a processor, by the name of its `Auto` class."""
    import transformers

    trust = runnable.settings.trust_remote_code
    with refusing(model):
        return getattr(transformers, kind).from_pretrained(**model.pretrained(), trust_remote_code=trust)


def load_network(runnable: bentobelt.Runnable, model: bentobelt.Model, kind: str, dtype: str = "float32") -> Any:
    """As this `Auto` class, on the runnable's device."""
    import torch
    import transformers

    auto_class = getattr(transformers, kind)
    trust: dict[str, Any] = {"trust_remote_code": runnable.settings.trust_remote_code}
    config = load_part(runnable, model, "AutoConfig")
    with refusing(model):
        with torch.device("meta"):  # what cannot be built is refused before its weights are fetched
            auto_class.from_config(config, **trust)
        network, report = auto_class.from_pretrained(
            **model.pretrained(weights=True), dtype=dtype, output_loading_info=True, **trust
        )
    # Only training uses wav2vec2's mask.
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name and "masked_spec" not in name):
        raise bentobelt.StartupError(f"{model.name!r} is not a model for {model.task}: it has no {missing[0]}")
    runnable.precision = dtype
    return network.to(runnable.device).eval()


def load(
    runnable: bentobelt.Runnable, model: bentobelt.Model, kind: str, dtype: str = "float32"
) -> tuple[Any, Any, int]:
    """The tokenizer, the network, and its longest input."""
    tokenizer = load_part(runnable, model, "AutoTokenizer")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise bentobelt.StartupError(f"cannot load {model.name!r} for {model.task}: it has no tokenizer")
    network = load_network(runnable, model, kind, dtype)
    return tokenizer, network, min(tokenizer.model_max_length, getattr(network.config, "max_position_embeddings", 512))


def pipeline(runnable: bentobelt.Runnable, task: Any, network: Any, **parts: Any) -> Any:
    """transformers' own steps before and after the network."""
    import transformers

    return transformers.pipeline(task, network, device=runnable.device, **parts)


class Encoder(bentobelt.Runnable):
    """A text model that follows the setting `dtype`. Where its layers cannot skip padding, a CPU reads texts alone."""

    def __init__(self, model: bentobelt.Model, kind: str) -> None:
        dtype = self.settings.dtype
        is_on_cpu = self.device.type == "cpu"
        stored = "float32" if is_on_cpu else _dtype_on_gpu(dtype)
        self.tokenizer, self.network, self.longest = load(self, model, kind, stored)
        self.takes_batches = True
        if is_on_cpu:
            dtype = "int8" if dtype == "int4" else dtype
            acceleration = bentobelt.accelerate(self.network, dtype, self.read_sample)
            self.precision = "16 bits" if dtype == "auto" else dtype
            self.takes_batches = acceleration.packs_batches

    def read_sample(self) -> None:
        self.network(**self.tokenizer(SAMPLE, truncation=True, max_length=self.longest, return_tensors="pt"))

    def batches(self, encoded: Any, pad_token: int | None) -> Iterator[dict[str, Any]]:
        """Tokenized rows as the network's inputs. With no token to pad with, each goes alone."""
        count = len(encoded["input_ids"])
        size = count if self.takes_batches and pad_token is not None else 1
        for start in range(0, count, size):
            yield padded({name: rows[start : start + size] for name, rows in encoded.items()}, pad_token, self.device)


def _dtype_on_gpu(dtype: str) -> str:
    """Some models overflow in float16."""
    import torch

    if dtype in ("float32", "float16", "bfloat16"):
        return dtype
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def padded(encoded: Any, pad_token: int | None, device: Any) -> dict[str, Any]:
    """Tokenized rows as tensors, padded on the right so that no position moves. Under the mask, any token will do."""
    import numpy as np
    import torch

    width = max(1, *map(len, encoded["input_ids"]))
    tensors = {}
    for name, rows in encoded.items():
        filling = (pad_token or 0) if name == "input_ids" else 0
        filled = np.array([row + [filling] * (width - len(row)) for row in rows], np.int64)
        tensors[name] = torch.from_numpy(filled).to(device)
    return tensors
