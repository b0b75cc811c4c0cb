"""Loading a transformers model for a Runnable."""

import importlib.util
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import bentobelt

USUAL_POSITIONS = 512  # where a model's are relative, and its tokenizer names no limit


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


def load_network(
    runnable: bentobelt.Runnable, model: bentobelt.Model, kind: str, dtype: str = "float32", **arguments: Any
) -> Any:
    """As this `Auto` class, on the runnable's device. `arguments` are for `from_pretrained`."""
    import torch
    import transformers

    auto_class = getattr(transformers, kind)
    trust: dict[str, Any] = {"trust_remote_code": runnable.settings.trust_remote_code}
    config = arguments.get("config") or load_part(runnable, model, "AutoConfig")
    with refusing(model):
        with torch.device("meta"):  # what cannot be built is refused before its weights are fetched
            auto_class.from_config(config, **trust)
        network, report = model.load(auto_class, dtype=dtype, output_loading_info=True, **trust, **arguments)
    # Only training uses wav2vec2's mask.
    if missing := sorted(name for name in report["missing_keys"] if "pooler" not in name and "masked_spec" not in name):
        raise bentobelt.StartupError(f"{model.name!r} is not a model for {model.task}: it has no {missing[0]}")
    runnable.precision = dtype
    return network.to(runnable.device).eval()


def follow_dtype(
    runnable: bentobelt.Runnable, network: Any, sample: Callable[[], object] | None = None
) -> tuple[Any, bool]:
    """The network on the tuned kernels, on a CPU at the setting `dtype`. Also says whether it takes padded batches."""
    import torch

    holder = torch.nn.Sequential(network)  # so that the network itself can be replaced
    if runnable.device.type != "cpu":
        bentobelt.accelerate(holder, whole_encoders=True)
        return holder[0], True
    dtype = "int8" if runnable.settings.dtype == "int4" else runnable.settings.dtype
    runnable.precision = "16 bits" if dtype == "auto" else dtype
    report = bentobelt.accelerate(holder, dtype, sample, skip_masked=True, whole_encoders=True)
    return holder[0], report.packs_batches


def load(
    runnable: bentobelt.Runnable, model: bentobelt.Model, kind: str, dtype: str = "float32"
) -> tuple[Any, Any, int]:
    """The tokenizer, the network, and its longest input."""
    tokenizer = load_part(runnable, model, "AutoTokenizer")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise bentobelt.StartupError(f"cannot load {model.name!r} for {model.task}: it has no tokenizer")
    network = load_network(runnable, model, kind, dtype)
    return tokenizer, network, min(tokenizer.model_max_length, positions(network) or USUAL_POSITIONS)


def positions(network: Any) -> int | None:
    """Those that a text can use. RoBERTa and its kin number them from the one after their padding token."""
    count: int | None = getattr(network.config, "max_position_embeddings", None)
    table = getattr(getattr(network.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    if not count or count < 0:
        return None
    return count if padding is None else count - padding - 1
