"""Reading a model's weights onto a backend: what all paths share, and the tuned path."""

import logging
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial

from bentobelt import machine
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.naming import FamilyWeights
from bentobelt.checkpoints.weights import Weights
from bentobelt.disk_cache import CacheEntry
from bentobelt.errors import Unsupported
from bentobelt.graph.program import Program
from bentobelt.kernels.interface import Backend, Capacity, Decoder, Matrix
from bentobelt.kernels.stored import MakeMatrix, StoredMatrix
from bentobelt.loading import backends, calibration, rounding
from bentobelt.loading.caching import code_stamp
from bentobelt.loading.calibration import Observer
from bentobelt.loading.encoder_decoder import decoder_of
from bentobelt.loading.head_decoder import HeadDecoder
from bentobelt.loading.inspection import ModelInfo
from bentobelt.loading.options import LoadOptions
from bentobelt.loading.precision import Precision
from bentobelt.loading.progress import Progress
from bentobelt.loading.sizing import CacheSize
from bentobelt.loading.tuned import Host, load_program
from bentobelt.loading.vision import ImageEncoder, Vision
from bentobelt.loading.weight_cache import cached_matrices
from bentobelt.loading.weight_checks import WeightCheck
from bentobelt.quantized import as_floats

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Built:
    """A model whose weights are loaded, and whose KV cache is yet to be sized."""

    decoder: Callable[[Capacity], Decoder]
    cache: CacheSize
    backend: Backend | None = None  # that holds the cache, unless the model has its own
    images: ImageEncoder | None = None
    why_no_images: str = ""  # if its tower's weights could not be loaded


@dataclass(frozen=True)
class Job:
    """All that is settled before the weights are read."""

    checkpoint: Checkpoint
    options: LoadOptions
    info: ModelInfo
    precision: Precision
    encode: Callable[[str], list[int]]
    progress: Progress
    check_unchanged: Callable[[], None]  # as `Checkpoint.watch` gives it

    def sampled(self, observed: Callable[[Observer], Decoder]) -> Callable[[], calibration.InputSizes]:
        """`observed` builds the model with all its products on an observer. It is run once, if it is needed."""

        @cache
        def input_sizes() -> calibration.InputSizes:
            self.progress.begin("Running a sample of text through the model, to round its weights by")
            observer = Observer()
            calibration.run_sample(observed(observer), calibration.sample_tokens(self.encode)[: self.info.context])
            return observer.input_sizes

        return input_sizes

    @contextmanager
    def making(
        self, backend: Backend, sampled: Callable[[], calibration.InputSizes] | None, layout: str
    ) -> Iterator[MakeMatrix]:
        """Matrices in this precision. Those that are packed for one `layout` are of no use to another.

        With nothing `sampled`, they are a vision tower's.
        """
        precision = self.precision
        weight_check = WeightCheck(precision.dtype, self.options.device)
        input_sizes = sampled or calibration.InputSizes

        def pack(stored: StoredMatrix) -> Matrix:
            parts = stored.read()
            if precision.dequantizes:
                parts = [as_floats(part) for part in parts]
            bits_for = rounding.bits_for if sampled else rounding.bits_for_tower
            if bits := bits_for(stored, parts, precision.rounding_bits):
                parts = [*rounding.rounded(parts, bits, input_sizes().of(stored.name))]
            elif stored.experts and precision.is_quantized and rounding.were_widened(parts):
                logger.warning("%s is held in 8 bits, as its experts are not all quantized alike", stored.name)
                parts = [*rounding.rounded(parts, rounding.BYTE)]
            phase = "Rounding the weights" if precision.rounding_bits else "Packing the weights"
            if sampled:
                self.progress.begin(phase, total=sum(self.info.all_weights or ()))
            else:
                self.progress.begin("Packing the vision tower")
            for part in parts:
                weight_check.check(part)
                machine.return_freed_memory()
                self.progress.advance(part.shape.numel())
            return backend.matrix(*parts, bias=stored.bias, gate=stored.gate, experts=stored.experts)

        with self._packed_matrices(layout) as packed:
            yield lambda stored: packed.get(stored.name) or packed.setdefault(stored.name, pack(stored))
            self.check_unchanged()  # or parts of two versions would be cached as one of them

    def _packed_matrices(self, layout: str) -> AbstractContextManager[dict[str, Matrix]]:
        """From the disk cache, on a CPU. A model's own code may change while its files do not."""
        device = self.options.device
        if device.type != "cpu" or self.info.has_own_code:
            return nullcontext({})
        facts = [self.checkpoint.fingerprint(), layout, repr(self.precision), backends.hardware(device)]
        return cached_matrices(CacheEntry("weights", facts, code_stamp()))


def build_tuned(job: Job, program: Program, vision: Vision | None, on_host: tuple[Job, frozenset[str]] | None) -> Built:
    """`on_host` is the job for the CPU, with the names of the modules that it keeps."""
    dtype = job.precision.dtype
    assert job.info.tiny_program
    backend = backends.checked_backend(partial(backends.on_random_weights, job.info.tiny_program), dtype, job.options)
    with _tuned_weights(job, program) as weights:
        with_head = job.info.with_head

        def observed(observer: Observer) -> Decoder:
            own = with_head.model if with_head else program
            return decoder_of(load_program(own, weights, observer, observer.make), observer, calibration.CAPACITY)

        sampled = job.sampled(observed)
        with job.making(backend, sampled, layout="tuned") as make, ExitStack() as stack:
            host = None
            if on_host:
                own_job, modules = on_host
                cpu = backends.for_products(own_job.precision.dtype, own_job.options.device, job.options.threads)
                making = own_job.making(cpu, sampled, layout="tuned" if backend.fuses else "not fused")
                host = Host(modules, cpu, stack.enter_context(making))
            try:
                head = load_program(with_head.head, weights, backend, make, host) if with_head else None
            except Unsupported as reason:  # a fine-tune often keeps the config's head, and drops its weights
                logger.info("%s has no draft head that can be used: %s", job.checkpoint.location, reason)
                head = with_head = None
            program = with_head.model if with_head else program
            whole = vision.tower.with_images(program) if vision else program
            loaded = load_program(whole, weights, backend, make, host)
    decoder = partial(HeadDecoder, loaded, head, backend) if head else partial(decoder_of, loaded, backend)
    built = Built(decoder, backends.cache_size(program.caches, dtype, job.options, program.state_size), backend)
    if vision is None:
        return built
    try:
        with job.making(backend, None, layout=f"tower {vision.files.fingerprint()}") as make:
            return replace(built, images=vision.load(backend, make))
    except Unsupported as reason:  # a fine-tune of the text model may have kept the whole one's config
        return replace(built, why_no_images=str(reason))


@contextmanager
def _tuned_weights(job: Job, program: Program) -> Iterator[Weights]:
    """One at a time from files that have the usual names, and else all at once through transformers."""
    with job.checkpoint.open_weights() as weights:
        if job.precision.quantization or f"{program.norms[-1].name}.weight" in FamilyWeights(weights).keys():  # noqa: SIM118
            yield weights
            return
    from bentobelt.hf import pretrained

    dtype = job.precision.dtype
    loadable = dtype if dtype.is_floating_point and not job.precision.is_quantized else "auto"
    yield pretrained.load_model(job.checkpoint, loadable, job.options.trust_remote_code).state_dict()
