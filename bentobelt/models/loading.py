"""From a model's name to a decoder, with a cache sized to the memory that is free."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from bentobelt import machine
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import StartupError, brief
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Capacity, Sampler
from bentobelt.kernels.reference import TorchKernels
from bentobelt.models import devices, probe, tuned
from bentobelt.models.interface import Decoder, Unsupported
from bentobelt.models.plain import PlainDecoder

logger = logging.getLogger(__name__)

CPU = torch.device("cpu")
DEFAULT_CONTEXT = 8192  # for models whose config states none
CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions", "context_length")
OWN_CODE = "it brings its own code, which runs only if you set BENTOBELT_TRUST_REMOTE_CODE=true"
BLOCK_MULTIPLE = 32  # of every backend's block size


@dataclass(frozen=True)
class LoadOptions:
    device: torch.device = CPU
    dtype: str = "auto"
    threads: int = 1
    trust_remote_code: bool = False
    cache_tokens: int | None = None
    context: int | None = None
    step_tokens: int = 512
    sequences: int = 64


@dataclass(frozen=True)
class LoadedModel:
    decoder: Decoder
    sampler: Sampler
    config: Any
    capacity: Capacity
    vocabulary: int
    path: str


def load(source: Checkpoint | str, options: LoadOptions) -> LoadedModel:
    """Raises StartupError, with the reason, for a model that cannot be served correctly."""
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
    config = read_config(checkpoint, options.trust_remote_code)
    with _refusing(checkpoint):
        verdict = _verdict(config, options)
        build = _tuned if verdict.path == "tuned" else _untuned
        decoder, capacity, dtype = build(checkpoint, config, verdict, options)
        vocabulary = decoder.forward([Span(-1, [0], 0, [0], 1)]).shape[1]
        decoder.forget(-1)
    logger.info(
        "%s takes the %s path (%s) on %s in %s, with a context of %d tokens and a KV cache of %d",
        *(checkpoint.location, verdict.path, verdict.reason, options.device, dtype),
        *(capacity.context, capacity.cache_tokens),
    )
    sampler = devices.sampler(options.device, vocabulary, options.threads)
    return LoadedModel(decoder, sampler, config, capacity, vocabulary, verdict.path)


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
    hardware = devices.describe(options.device)
    if options.device.type != "cpu":
        return probe.choose(config, lambda: TorchKernels(torch.float32, probe.CAPACITY, CPU), hardware)
    return probe.choose(config, lambda: devices.tuned_kernels(config, torch.float32, probe.CAPACITY, CPU, 1), hardware)


def _dtype(config: Any, options: LoadOptions, path: str) -> torch.dtype:
    """By default: as wide as stored on the tuned CPU path, float32 where torch does a CPU's sums, 16 bits on a GPU."""
    tuned_cpu = path == "tuned" and options.device.type == "cpu"
    if options.dtype == "int16" and not tuned_cpu:
        raise Unsupported(f"dtype int16 is for the tuned path on a CPU, not the {path} path on {options.device}")
    if options.dtype != "auto":
        chosen: torch.dtype = getattr(torch, options.dtype)
        return chosen
    stored = config.dtype if config.dtype in probe.TOLERANCES else torch.float32
    if options.device.type == "cpu":
        return devices.fastest_on_cpu(stored) if tuned_cpu else torch.float32
    has_bfloat16 = torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.bfloat16 if has_bfloat16 and stored != torch.float16 else torch.float16


def _context(config: Any) -> int:
    context = next((size for name in CONTEXT_NAMES if (size := getattr(config, name, None) or 0) > 0), DEFAULT_CONTEXT)
    rope = getattr(config, "rope_parameters", None) or {}
    original = rope.get("original_max_position_embeddings") or context
    if rope.get("rope_type") == "longrope":  # past this, its frequencies change, and all that is cached goes stale
        return int(min(context, original))
    if rope.get("rope_type") == "yarn":  # a model's card tells its users to add the factor, and to change nothing else
        return int(max(context, original * (rope.get("factor") or 1)))
    return int(context)


def _capacity(config: Any, options: LoadOptions, token_bytes: int, weight_bytes: int = 0) -> Capacity:
    """`weight_bytes` are still to be allocated."""
    context = _context(config.get_text_config())
    context = min(context, options.context or context)
    if options.device.type == "cuda":
        torch.cuda.empty_cache()
        free, _ = torch.cuda.mem_get_info(options.device)
        room, useful = 0.8 * (free - weight_bytes), 2 * options.sequences * context
    else:
        room, useful = 0.5 * (machine.free_memory() - weight_bytes), max(context, 1024 * options.sequences)
    tokens = int(options.cache_tokens or min(useful, room // token_bytes)) // BLOCK_MULTIPLE * BLOCK_MULTIPLE
    if tokens < BLOCK_MULTIPLE:
        raise Unsupported("its weights leave no memory for a KV cache")
    return Capacity(tokens, min(context, tokens), options.step_tokens, options.sequences)


def _tuned(
    checkpoint: Checkpoint, config: Any, verdict: probe.Verdict, options: LoadOptions
) -> tuple[Decoder, Capacity, torch.dtype]:
    dtype = _dtype(config, options, verdict.path)
    weight_count, token_count = tuned.sizes(config)
    capacity = _capacity(config, options, token_count * dtype.itemsize, weight_count * dtype.itemsize)
    kernels = devices.tuned_kernels(config, dtype, capacity, options.device, options.threads)
    with ExitStack() as opened:
        readable = [file for file in checkpoint.weight_files() if file.suffix == ".safetensors"]
        shards = [opened.enter_context(safe_open(file, "pt")) for file in readable]
        homes = {name: shard for shard in shards for name in shard.keys()}  # noqa: SIM118

        def weights(name: str) -> torch.Tensor | None:
            return homes[name].get_tensor(name) if name in homes else None

        source: tuned.Weights = weights
        if "model.norm.weight" not in homes:  # transformers can load nothing as int16
            source = _pretrained(checkpoint, dtype if dtype.is_floating_point else "auto", options).state_dict().get
        return tuned.TunedDecoder(config, source, kernels, capacity.context), capacity, dtype


def _untuned(
    checkpoint: Checkpoint, config: Any, verdict: probe.Verdict, options: LoadOptions
) -> tuple[Decoder, Capacity, torch.dtype]:
    from bentobelt.models.paged import PagedDecoder

    dtype, text = _dtype(config, options, verdict.path), config.get_text_config()
    # transformers' default attention leaves out the cap on scores.
    attention = {"attn_implementation": "eager"} if getattr(text, "attn_logit_softcapping", None) else {}
    model = _pretrained(checkpoint, dtype, options, **attention).to(options.device)
    if verdict.path == "plain":
        width = getattr(text, "num_hidden_layers", 32) * model.get_input_embeddings().weight.shape[1]
        decoder = PlainDecoder(model, verdict.feed or probe.choose_feed(model))
        return decoder, _capacity(config, options, 2 * width * dtype.itemsize), dtype
    gauge = PagedDecoder(model, TorchKernels(dtype, probe.CAPACITY, options.device))
    gauge.forward([Span(-1, [0], 0, [0], 1)])
    capacity = _capacity(config, options, gauge.token_bytes)
    kernels = devices.paged_kernels(partial(PagedDecoder, model), dtype, capacity, options.device)
    return PagedDecoder(model, kernels), capacity, dtype


def _pretrained(checkpoint: Checkpoint, dtype: torch.dtype | str, options: LoadOptions, **extra: Any) -> Any:
    from transformers import AutoModelForCausalLM

    extra |= {"dtype": dtype, "trust_remote_code": options.trust_remote_code, "output_loading_info": True}
    loaded: Any = AutoModelForCausalLM.from_pretrained(**checkpoint.pretrained(weights=True), **extra)
    model, report = loaded
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with noise
        raise Unsupported(f"its files lack {len(missing)} of a causal language model's weights, such as {missing[0]}")
    return model.eval()
