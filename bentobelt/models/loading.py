"""From a model's name to a decoder, with a cache sized to the memory that is free."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import StartupError, brief
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Capacity, Kernels, Sampler
from bentobelt.kernels.pytorch.backend import TorchKernels
from bentobelt.models import devices, families, probe, sizing, tuned
from bentobelt.models.description import Description
from bentobelt.models.interface import Decoder, Unsupported
from bentobelt.models.options import CPU
from bentobelt.models.options import LoadOptions as LoadOptions
from bentobelt.models.plain import PlainDecoder

logger = logging.getLogger(__name__)

OWN_CODE = "it brings its own code, which runs only if you set BENTOBELT_TRUST_REMOTE_CODE=true"
ONE_TOKEN = Span(sequence=-1, tokens=[0], start=0, blocks=[0], logit_count=1)  # a pass that shows a model's sizes


@dataclass(frozen=True)
class LoadedModel:
    decoder: Decoder
    sampler: Sampler
    config: Any
    capacity: Capacity
    vocabulary: int
    path: str


class _Built(NamedTuple):
    decoder: Decoder
    capacity: Capacity
    dtype: torch.dtype


def load(source: Checkpoint | str, options: LoadOptions) -> LoadedModel:
    """Raises StartupError, with the reason, for a model that cannot be served correctly."""
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
    config = read_config(checkpoint, options.trust_remote_code)
    with _refusing(checkpoint):
        verdict = _verdict(config, options)
        built = _build(checkpoint, config, verdict, options)
        vocabulary = built.decoder.forward([ONE_TOKEN]).shape[1]
        built.decoder.forget(ONE_TOKEN.sequence)
    logger.info(
        "%s takes the %s path (%s) on %s in %s, with a context of %d tokens and a KV cache of %d",
        checkpoint.location,
        verdict.path,
        verdict.reason,
        options.device,
        built.dtype,
        built.capacity.context,
        built.capacity.cache_tokens,
    )
    sampler = devices.sampler(options.device, vocabulary, options.threads)
    return LoadedModel(built.decoder, sampler, config, built.capacity, vocabulary, verdict.path)


def read_config(checkpoint: Checkpoint, trust_remote_code: bool) -> Any:
    """Raises StartupError for a model whose config shows that it cannot be served."""
    own_code = (checkpoint.read_json("config.json") or {}).get("auto_map", {})
    checkpoint.check_quantization()
    with _refusing(checkpoint):
        try:
            config = AutoConfig.from_pretrained(**checkpoint.pretrained(), trust_remote_code=trust_remote_code)
        except ValueError:
            if own_code and not trust_remote_code:
                raise Unsupported(OWN_CODE) from None
            raise
        if type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING:
            if "AutoModelForCausalLM" not in own_code:
                raise Unsupported(f"transformers has no causal language model of the type {config.model_type}")
            if not trust_remote_code:
                raise Unsupported(OWN_CODE)
    return config


@contextmanager
def _refusing(checkpoint: Checkpoint) -> Iterator[None]:
    try:
        yield
    except (Unsupported, OSError, ValueError, ImportError, SafetensorError, torch.OutOfMemoryError) as error:
        raise StartupError(f"cannot serve {checkpoint.location!r}: {brief(error)}") from error


def _verdict(config: Any, options: LoadOptions) -> probe.Verdict:
    if options.trust_remote_code and "AutoModelForCausalLM" in getattr(config, "auto_map", {}):
        return probe.Verdict("plain", "it brings its own code")

    def trial_kernels(description: Description) -> Kernels:
        """The miniature runs on the CPU, even for a model that will not."""
        if options.device.type != "cpu":
            return TorchKernels(torch.float32, probe.CAPACITY, CPU)
        return devices.tuned_kernels(description, torch.float32, probe.CAPACITY, CPU, threads=1)

    return probe.choose(config, trial_kernels, devices.hardware(options.device))


def _dtype(config: Any, options: LoadOptions, path: str) -> torch.dtype:
    """By default: as wide as stored on the tuned CPU path, float32 where torch does a CPU's sums, 16 bits on a GPU."""
    tuned_cpu = path == "tuned" and options.device.type == "cpu"
    if options.dtype == "int16" and not tuned_cpu:
        raise Unsupported(f"dtype int16 is for the tuned path on a CPU, not the {path} path on {options.device}")
    if options.dtype != "auto":
        chosen: torch.dtype = getattr(torch, options.dtype)
        return chosen
    stored = config.dtype if config.dtype in probe.TOLERANCES else torch.float32
    if tuned_cpu:
        return devices.fastest_on_cpu(stored)
    if options.device.type == "cpu":
        return torch.float32
    if stored != torch.float16 and torch.cuda.is_bf16_supported(including_emulation=False):
        return torch.bfloat16
    return torch.float16


def _build(checkpoint: Checkpoint, config: Any, verdict: probe.Verdict, options: LoadOptions) -> _Built:
    dtype = _dtype(config, options, verdict.path)
    if verdict.path == "plain" and options.cache_dtype == "int8":
        raise Unsupported("kv_cache_dtype int8 is not for the plain path, where the model keeps its own cache")
    if verdict.path == "tuned":
        return _tuned(checkpoint, config, dtype, options)
    extra = {}
    if getattr(config.get_text_config(), "attn_logit_softcapping", None):
        extra["attn_implementation"] = "eager"  # transformers' default attention leaves out the cap on scores
    model = _pretrained(checkpoint, dtype, options, **extra).to(options.device)
    if verdict.path == "paged":
        return _paged(model, config, dtype, options)
    return _plain(model, config, dtype, options, verdict.feed)


def _tuned(checkpoint: Checkpoint, config: Any, dtype: torch.dtype, options: LoadOptions) -> _Built:
    description = families.describe(config)
    token_bytes = description.sizes.cached_per_token * dtype.itemsize
    weight_bytes = description.sizes.weights * dtype.itemsize
    capacity = sizing.capacity(config, options, token_bytes, weight_bytes)
    kernels = devices.tuned_kernels(description, dtype, capacity, options.device, options.threads)
    with _open_weights(checkpoint, dtype, options) as weights:
        decoder = tuned.TunedDecoder(description, weights, kernels, capacity.context)
    return _Built(decoder, capacity, dtype)


def _paged(model: Any, config: Any, dtype: torch.dtype, options: LoadOptions) -> _Built:
    from bentobelt.models.paged import PagedDecoder

    gauge = PagedDecoder(model, TorchKernels(dtype, probe.CAPACITY, options.device))
    gauge.forward([ONE_TOKEN])
    capacity = sizing.capacity(config, options, gauge.token_bytes)
    kernels = devices.paged_kernels(partial(PagedDecoder, model), dtype, capacity, options.device)
    return _Built(PagedDecoder(model, kernels), capacity, dtype)


def _plain(model: Any, config: Any, dtype: torch.dtype, options: LoadOptions, feed: str | None) -> _Built:
    decoder = PlainDecoder(model, feed or probe.choose_feed(model))
    # The model's own cache cannot be measured, so take it for a key and a value of full width in every layer.
    layers = getattr(config.get_text_config(), "num_hidden_layers", 32)
    width = model.get_input_embeddings().weight.shape[1]
    token_bytes = 2 * layers * width * dtype.itemsize
    return _Built(decoder, sizing.capacity(config, options, token_bytes), dtype)


@contextmanager
def _open_weights(checkpoint: Checkpoint, dtype: torch.dtype, options: LoadOptions) -> Iterator[Any]:
    """One at a time from safetensors that have the usual names, and else all at once through transformers."""
    with ExitStack() as opened:
        shard_of = {}
        for file in checkpoint.weight_files():
            if file.suffix == ".safetensors":
                shard = opened.enter_context(safe_open(file, "pt"))
                shard_of.update(dict.fromkeys(shard.keys(), shard))

        def read(name: str) -> torch.Tensor | None:
            return shard_of[name].get_tensor(name) if name in shard_of else None

        if "model.norm.weight" in shard_of:
            yield SimpleNamespace(keys=shard_of.keys, get=read)
        else:
            loadable = dtype if dtype.is_floating_point else "auto"  # transformers can load nothing as int16
            yield _pretrained(checkpoint, loadable, options).state_dict()


def _pretrained(checkpoint: Checkpoint, dtype: torch.dtype | str, options: LoadOptions, **extra: Any) -> Any:
    from transformers import AutoModelForCausalLM

    loaded: Any = AutoModelForCausalLM.from_pretrained(
        **checkpoint.pretrained(weights=True),
        dtype=dtype,
        trust_remote_code=options.trust_remote_code,
        output_loading_info=True,
        **extra,
    )
    model, report = loaded
    missing = sorted(report["missing_keys"])
    if missing:  # transformers would fill them with noise
        raise Unsupported(f"its files lack {len(missing)} of a causal language model's weights, such as {missing[0]}")
    return model.eval()
