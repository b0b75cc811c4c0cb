"""Reading a model's weights into a decoder: what all paths share, and the tuned path."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch

from bentobelt import machine
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.checkpoints.weights import Weights
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Capacity, Packer
from bentobelt.models import calibration, devices, matrices, sizing
from bentobelt.models.description import Description
from bentobelt.models.interface import Decoder
from bentobelt.models.kinds import KindCheck
from bentobelt.models.multimodal import TextWeights
from bentobelt.models.options import LoadOptions
from bentobelt.models.precision import Precision
from bentobelt.models.progress import Progress
from bentobelt.models.stored import MakeMatrix
from bentobelt.models.survey import Survey
from bentobelt.models.tuned import TunedDecoder
from bentobelt.quantized import Weight

ONE_TOKEN = Span(sequence=-1, tokens=[0], start=0, blocks=[0], logit_count=1)  # a pass that shows a model's sizes
SCALE_BYTES = 4  # for each head of a key or value in 8 bits

OnGauge = Callable[[calibration.Gauge], Decoder]  # builds the model with all its products on the gauge


@dataclass(frozen=True)
class Built:
    decoder: Decoder
    capacity: Capacity
    token_bytes: int  # in the KV cache
    kernels: object = None  # that hold the cache, unless the model has its own


@dataclass(frozen=True)
class Job:
    """All that is settled before the weights are read."""

    checkpoint: Checkpoint
    options: LoadOptions
    survey: Survey
    precision: Precision
    spare_bytes: int  # what the weights are expected to leave free
    encode: Callable[[str], list[int]]
    progress: Progress
    check_unchanged: Callable[[], None]  # as `Checkpoint.watch` gives it

    def capacity(self, token_bytes: int, spare_bytes: int) -> Capacity:
        return sizing.capacity(self.survey.context, self.options, token_bytes, spare_bytes)

    @contextmanager
    def making(self, packer: Packer, on_gauge: OnGauge, layout: str) -> Iterator[MakeMatrix]:
        """Matrices in this precision. Those that are packed for one `layout` are of no use to another."""
        precision = self.precision
        kinds = KindCheck(precision.dtype, self.options.device)

        def measure(gauge: calibration.Gauge) -> None:
            self.progress.begin("Running a sample of text through the model, to round its weights by")
            tokens = calibration.sample_tokens(self.encode)[: self.survey.context]
            calibration.run_sample(on_gauge(gauge), tokens)

        def inspect(part: Weight) -> None:
            self._announce_packing()
            kinds.check(part)
            machine.return_freed_memory()
            self.progress.advance(part.shape.numel())

        recipe = matrices.Recipe(precision.rounding_bits, self._fingerprint(layout), dequantize=precision.dequantizes)
        with matrices.making(packer, recipe, measure, inspect) as make:
            yield make
            self.check_unchanged()  # or parts of two versions would be cached as one of them

    def _fingerprint(self, layout: str) -> str | None:
        """None if the packed weights are not to be cached. A model's own code may change while its files do not."""
        if self.options.device.type != "cpu" or self.survey.has_own_code:
            return None
        return f"{self.checkpoint.fingerprint()} {layout}"

    def _announce_packing(self) -> None:
        counts = self.survey.weights
        phase = "Rounding the weights" if self.precision.rounding_bits else "Packing the weights"
        self.progress.begin(phase, total=counts.layers + counts.tables if counts else 0)


def build_tuned(job: Job, description: Description) -> Built:
    options = job.options
    token_bytes = tuned_token_bytes(description, job.precision.dtype, options)
    capacity = job.capacity(token_bytes, job.spare_bytes)
    kernels = devices.tuned_kernels(description, job.precision.dtype, capacity, options.device, options.threads)
    with _tuned_weights(job) as weights:

        def on_gauge(gauge: calibration.Gauge) -> Decoder:
            return TunedDecoder(
                description, weights, calibration.GaugeKernels(gauge), calibration.MAX_TOKENS, gauge.make
            )

        with job.making(kernels, on_gauge, layout="tuned") as make:
            decoder = TunedDecoder(description, weights, kernels, capacity.context, make)
    return Built(decoder, capacity, token_bytes, kernels)


def tuned_token_bytes(description: Description, dtype: torch.dtype, options: LoadOptions) -> int:
    sizes = description.sizes
    is_int8 = options.cache_dtype == "int8"
    if options.device.type == "cpu":
        from bentobelt.kernels.cpu import kv

        return sizes.layers * kv.token_bytes(sizes.kv_heads, sizes.head_dim, sizes.head_dim, dtype, is_int8)
    if is_int8:
        return sizes.cached_per_token + sizes.cached_per_token // sizes.head_dim * SCALE_BYTES
    return sizes.cached_per_token * dtype.itemsize


@contextmanager
def _tuned_weights(job: Job) -> Iterator[Weights]:
    """One at a time from files that have the usual names, and else all at once through transformers."""
    with job.checkpoint.open_weights() as weights:
        if job.precision.quantization or "model.norm.weight" in TextWeights(weights).keys():  # noqa: SIM118
            yield weights
            return
    from bentobelt.models import pretrained

    dtype = job.precision.dtype
    loadable = dtype if dtype.is_floating_point and not job.precision.is_narrow else "auto"
    yield pretrained.load_model(job.checkpoint, loadable, job.options.trust_remote_code).state_dict()
