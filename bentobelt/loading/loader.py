"""From a model's name to a decoder, with a cache sized to the memory that is free."""

import functools
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

import torch
from safetensors import SafetensorError

from adaptive_batching.tokens.roofline import Sparsity
from bentobelt import machine
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import StartupError, Unsupported, brief
from bentobelt.families.vision.tower import Tower
from bentobelt.kernels.batch import Span, block_tables
from bentobelt.kernels.interface import Capacity, Decoder, Sampler
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.loading import backends, precision, profiling, sizing
from bentobelt.loading.building import Built, Job, build_tuned
from bentobelt.loading.encoder_decoder import EncoderDecoder, EncoderFacts
from bentobelt.loading.footprint import Footprint
from bentobelt.loading.head_decoder import HeadDecoder
from bentobelt.loading.inspection import inspect
from bentobelt.loading.offload import Offload
from bentobelt.loading.options import CPU
from bentobelt.loading.options import LoadOptions as LoadOptions
from bentobelt.loading.progress import Progress
from bentobelt.loading.tokenizer import PreparedTokenizer, load_tokenizer
from bentobelt.loading.vision import ImageEncoder, Vision

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ModelFacts:
    """What those who make its requests must know of a loaded model."""

    context: int
    vocabulary: int
    end_tokens: list[int]
    held_bytes: int = 0  # by its weights and its KV cache
    precision: str = ""
    encoder: EncoderFacts | None = None
    cache_tokens: int = 0
    tower: Tower | None = None
    why_no_images: str = ""  # if it has a tower that is not used


@dataclass(frozen=True)
class LoadedModel:
    decoder: Decoder
    sampler: Sampler
    capacity: Capacity
    vocabulary: int
    end_tokens: list[int]  # those that its config names
    path: str
    device: torch.device = CPU
    feed: Callable[[torch.Tensor], None] | None = None  # `ReferenceBackend.feed`, if its steps can overlap
    held_bytes: int = 0
    precision: str = ""
    sparsity: Sparsity | None = None
    images: ImageEncoder | None = None
    why_no_images: str = ""

    @property
    def facts(self) -> ModelFacts:
        encoder = self.decoder.facts if isinstance(self.decoder, EncoderDecoder) else None
        context, cache_tokens = self.capacity.context, self.capacity.cache_tokens
        facts = ModelFacts(
            context, self.vocabulary, self.end_tokens, self.held_bytes, self.precision, encoder, cache_tokens
        )
        return replace(facts, tower=self.images.tower if self.images else None, why_no_images=self.why_no_images)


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
            self._info = inspect(checkpoint, options, self.progress)
            self._precision = precision.choose(self._info, checkpoint.quantization(), options)
            self.why_no_images = ""
            self.vision = self._find_vision()
            self.footprint = Footprint(checkpoint, self._info, self._precision, self.vision, options)
        self.probed = self._info.probed
        self.encoder = self._info.encoder
        self.precision = str(self._precision)
        self.context = self.footprint.context

    @functools.cached_property
    def tokenizer(self) -> PreparedTokenizer:
        return load_tokenizer(self._checkpoint, self._options.trust_remote_code)

    def load(self, memory_budget: int | None = None) -> LoadedModel:
        """It takes no more than that on its device, unless the size of its cache is given."""
        footprint = self.footprint
        with self._refusing():
            free = sizing.free_bytes(self._options.device)  # other programs may have taken some of the budget
            offload = footprint.offload(
                free if memory_budget is None else min(free, max(memory_budget, footprint.need.least))
            )
            weight_bytes = offload.device_bytes if offload else footprint.weight_bytes
            fixed_bytes = weight_bytes + footprint.working_bytes
            options = replace(self._options, cache_bytes=None if memory_budget is None else memory_budget - fixed_bytes)
            built = self._build(offload)
            self.why_no_images = self.why_no_images or built.why_no_images
            if self.why_no_images and options.image_tokens:
                logger.warning("%s reads only text, since %s", self._checkpoint.location, self.why_no_images)
            machine.return_freed_memory()
            spare_bytes = sizing.free_bytes(options.device)
            if options.device.type == "cpu":  # its weights may be in files that are mapped, and not yet read
                spare_bytes = min(spare_bytes, free - weight_bytes)
            capacity = sizing.capacity(built.cache, self.context, options, spare_bytes)
            on_gpu = built.backend if isinstance(built.backend, ReferenceBackend) else None
            sampler = backends.sampler(options.device, options.threads)
            if on_gpu:
                for_images = self.vision.working_bytes(options.image_tokens) if self.vision else 0
                capacity = profiling.profiled_capacity(built, capacity, sampler, options, for_images)
            decoder = built.decoder(capacity)
            if on_gpu:
                on_gpu.capture_graphs()
            vocabulary = _vocabulary(decoder)
        logger.info(
            "%s takes the %s path (%s) on %s in %s, with a context of %d tokens and a KV cache of %d%s%s",
            self._checkpoint.location,
            self.probed.path,
            self.probed.reason,
            options.device,
            self._precision,
            capacity.context,
            capacity.cache_tokens,
            " in int8" if capacity.int8_cache else "",
            f", and {capacity.state_slots} slots for recurrent states" if capacity.state_slots else "",
        )
        if offload:
            logger.info("%s is cut between %s and the CPU: %s", self._checkpoint.location, options.device, offload)
        if isinstance(decoder, HeadDecoder):
            logger.info("%s drafts with its own draft head (MTP)", self._checkpoint.location)
        return LoadedModel(
            decoder=decoder,
            sampler=sampler,
            capacity=capacity,
            vocabulary=vocabulary,
            end_tokens=self._info.end_tokens,
            path=self.probed.path,
            device=options.device,
            feed=backends.checked_feed(on_gpu, decoder) if on_gpu else None,
            held_bytes=fixed_bytes + built.cache.bytes_of(capacity),
            precision=self.precision,
            sparsity=self._info.program.sparsity if self._info.program else None,
            images=built.images,
            why_no_images=self.why_no_images,
        )

    def _find_vision(self) -> Vision | None:
        if not self._options.image_tokens:
            self.why_no_images = "the setting images is off"
            return None
        try:
            return Vision.of(self._checkpoint, self._info.program)
        except Unsupported as reason:
            self.why_no_images = str(reason)
            return None

    def _build(self, offload: Offload | None) -> Built:
        checkpoint = self._checkpoint
        job = Job(
            checkpoint, self._options, self._info, self._precision, self._encode, self.progress, checkpoint.watch()
        )
        if self._info.program:
            host = None
            if offload:
                on_cpu = replace(job, options=replace(job.options, device=CPU), precision=self.footprint.host_precision)
                host = (on_cpu, offload.modules)
            return build_tuned(job, self._info.program, self.vision, host)
        from bentobelt.loading.building_hf import build_on_modules  # which imports transformers

        return build_on_modules(job)

    def _encode(self, text: str) -> list[int]:
        tokens: list[int] = self.tokenizer.backend.encode(text).ids
        return tokens

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except (Unsupported, OSError, ValueError, ImportError, SafetensorError, torch.OutOfMemoryError) as error:
            raise StartupError(f"cannot serve {self._checkpoint.location!r}: {brief(error)}") from error


def _vocabulary(decoder: Decoder) -> int:
    """Configs do not all say it in the same way, and some heads are padded."""
    logits = decoder.forward([Span(sequence=-1, tokens=[0], start=0, tables=block_tables(decoder, [0]), logit_count=1)])
    decoder.forget(-1)
    return logits.shape[1]
