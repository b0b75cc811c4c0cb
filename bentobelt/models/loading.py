"""From a model's name to a decoder, with a cache sized to the memory that is free."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from safetensors import SafetensorError

from bentobelt import machine
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import StartupError, brief
from bentobelt.kernels.interface import Capacity, Sampler
from bentobelt.kernels.pytorch.backend import TorchKernels
from bentobelt.models import devices, precision, sizing, trial
from bentobelt.models.building import ONE_TOKEN, Built, Job, build_tuned, tuned_token_bytes
from bentobelt.models.interface import Decoder, Unsupported
from bentobelt.models.options import CPU
from bentobelt.models.options import LoadOptions as LoadOptions
from bentobelt.models.progress import Progress
from bentobelt.models.survey import survey
from bentobelt.models.tokenizer import PreparedTokenizer, load_tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFacts:
    """What those who make its requests must know of a loaded model."""

    context: int
    vocabulary: int
    end_tokens: list[int]
    held_bytes: int = 0  # by its weights and its KV cache
    precision: str = ""


@dataclass(frozen=True)
class LoadedModel:
    decoder: Decoder
    sampler: Sampler
    capacity: Capacity
    vocabulary: int
    end_tokens: list[int]  # those that its config names
    path: str
    device: torch.device = CPU
    feed: Callable[[torch.Tensor], None] | None = None  # `TorchKernels.feed`, if its steps can overlap
    held_bytes: int = 0
    precision: str = ""

    @property
    def facts(self) -> ModelFacts:
        return ModelFacts(self.capacity.context, self.vocabulary, self.end_tokens, self.held_bytes, self.precision)


def load(source: Checkpoint | str, options: LoadOptions) -> LoadedModel:
    """Raises StartupError, with the reason, for a model that cannot be served correctly."""
    checkpoint = source if isinstance(source, Checkpoint) else Checkpoint(source)
    return Loader(checkpoint, options).load()


class Loader:
    """Making one raises StartupError for all that can be refused without fetching the weights, but for their size."""

    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        self.progress = Progress()
        self._checkpoint = checkpoint
        self._options = options
        with self._refusing():
            checkpoint.check_quantization()
            self._survey = survey(checkpoint, options, self.progress)
            self._precision = precision.choose(self._survey, checkpoint.quantization(), options)
            self._weight_bytes = self._expected_weight_bytes()

    @property
    def footprint(self) -> sizing.Footprint:
        description = self._survey.description
        token_bytes = tuned_token_bytes(description, self._precision.dtype, self._options) if description else None
        context = min(self._survey.context, self._options.context or self._survey.context)
        return sizing.Footprint(self._weight_bytes, token_bytes, context, self._narrower_sizes())

    @functools.cached_property
    def tokenizer(self) -> PreparedTokenizer:
        return load_tokenizer(self._checkpoint, self._options.trust_remote_code)

    def load(self, cache_bytes: int | None = None) -> LoadedModel:
        """`cache_bytes` is the most that a KV cache may take, unless its size is given."""
        options = self._options = replace(self._options, cache_bytes=cache_bytes)
        with self._refusing():
            sizing.check_fit(self.footprint, str(self._precision), options.device)
            built = self._build()
            on_gpu = built.kernels if isinstance(built.kernels, TorchKernels) else None
            if on_gpu:
                on_gpu.give_up_cache()
            vocabulary = built.decoder.forward([ONE_TOKEN]).shape[1]
            built.decoder.forget(ONE_TOKEN.sequence)
            machine.return_freed_memory()
            sampler = devices.sampler(options.device, vocabulary, options.threads)
            if on_gpu:
                capacity = trial.tried_capacity(built.decoder, on_gpu, sampler, built.token_bytes, options)
            else:
                capacity = self._settled_capacity(built)
        logger.info(
            "%s takes the %s path (%s) on %s in %s, with a context of %d tokens and a KV cache of %d%s",
            self._checkpoint.location,
            self._survey.verdict.path,
            self._survey.verdict.reason,
            options.device,
            self._precision,
            capacity.context,
            capacity.cache_tokens,
            " in int8" if capacity.int8_cache else "",
        )
        return LoadedModel(
            decoder=built.decoder,
            sampler=sampler,
            capacity=capacity,
            vocabulary=vocabulary,
            end_tokens=self._survey.end_tokens,
            path=self._survey.verdict.path,
            device=options.device,
            feed=devices.checked_feed(on_gpu) if on_gpu else None,
            held_bytes=self._weight_bytes + capacity.cache_tokens * built.token_bytes,
            precision=str(self._precision),
        )

    def _build(self) -> Built:
        spare_bytes = sizing.free_bytes(self._options.device) - self._weight_bytes
        job = Job(
            self._checkpoint,
            self._options,
            self._survey,
            self._precision,
            spare_bytes,
            self._encode,
            self.progress,
            self._checkpoint.watch(),
        )
        if self._survey.description:
            return build_tuned(job, self._survey.description)
        from bentobelt.models.building_modules import build_on_modules  # which imports transformers

        return build_on_modules(job)

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.backend.encode(text).ids
        return tokens

    def _settled_capacity(self, built: Built) -> Capacity:
        """A CPU's cache takes memory only as it is used, so it can still be cut if the weights took more."""
        if self._options.device.type != "cpu":
            return built.capacity
        now = sizing.capacity(self._survey.context, self._options, built.token_bytes, machine.free_memory())
        return min(built.capacity, now, key=lambda capacity: capacity.cache_tokens)

    def _expected_weight_bytes(self) -> int:
        """0 if it cannot be told."""
        counts = self._survey.weights
        held = self._precision
        if counts is None or self._survey.has_foreign_quantization:
            return self._checkpoint.stored_bytes() or 0
        if not held.is_narrow:
            return counts.bytes_in(held.dtype)
        rounded = counts.bytes_rounded(held.rounding_bits or 8)
        stored = self._checkpoint.stored_bytes() if held.quantization else None
        if stored is None:
            return rounded
        return min(stored, rounded) if held.rounding_bits else stored

    def _narrower_sizes(self) -> dict[str, int]:
        counts = self._survey.weights
        if counts is None or self._survey.verdict.against_products:
            return {}
        return {dtype: counts.bytes_rounded(bits) for dtype, bits in precision.ROUNDED_BITS.items()}

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (Unsupported, OSError, ValueError, ImportError, SafetensorError, torch.OutOfMemoryError) as error:
            raise StartupError(f"cannot serve {self._checkpoint.location!r}: {brief(error)}") from error
