"""Building a decoder of transformers' modules, for the paged and plain paths."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Adapter, Products
from bentobelt.lowrank import Update
from bentobelt.models import assembly, calibration, devices, pretrained, probe, sizing
from bentobelt.models.building import ONE_TOKEN, Built, Job
from bentobelt.models.interface import Decoder
from bentobelt.models.multimodal import TextWeights
from bentobelt.models.options import CPU
from bentobelt.models.paged import PagedDecoder
from bentobelt.models.plain import PlainDecoder

SHORT_STEP_TOKENS = 128


def build_on_modules(job: Job) -> Built:
    options = job.options
    dtype = job.precision.dtype
    config = pretrained.read_config(job.checkpoint, options.trust_remote_code)
    products = None
    if _needs_products(job):
        products = devices.products(dtype, options.device, options.threads)
        model = _assembled(job, config, products) or _adopted(job, config, products)
    else:
        model = _loaded(job, config, dtype).to(options.device)
    # A CPU's weights may be in files that are mapped, and not yet read.
    spare_bytes = job.spare_bytes if options.device.type == "cpu" else sizing.free_bytes(options.device)
    build = _paged if job.survey.verdict.path == "paged" else _plain
    built = build(job, model, spare_bytes)
    if products and options.device.type == "cpu":
        return replace(built, decoder=_SparingTorchThreads(built.decoder))
    return built


class _SparingTorchThreads:
    """torch's threads spin after each operation, on the cores that our products need. Short steps do without them."""

    def __init__(self, decoder: Decoder) -> None:
        self.block_size = decoder.block_size
        self.shares_blocks = decoder.shares_blocks
        self._decoder = decoder

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        threads = torch.get_num_threads()
        if sum(len(span.tokens) for span in spans) <= SHORT_STEP_TOKENS:
            torch.set_num_threads(1)
        try:
            return self._decoder.forward(spans)
        finally:
            torch.set_num_threads(threads)

    def forget(self, sequence: int) -> None:
        self._decoder.forget(sequence)

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        return self._decoder.adapter(updates)


def _needs_products(job: Job) -> bool:
    """On a GPU, torch multiplies floats as fast as we do, and experts faster."""
    if job.survey.verdict.against_products:
        return False
    return job.options.device.type == "cpu" or bool(job.precision.is_narrow or job.precision.quantization)


def _assembled(job: Job, config: Any, products: Products) -> Any:
    """A matrix at a time. None if only transformers can read the files."""
    if job.survey.has_own_code:
        return None
    arguments = pretrained.model_arguments(config)
    with job.checkpoint.open_weights() as stored:
        if not stored.keys():
            return None
        weights = TextWeights(stored)

        def on_gauge(gauge: calibration.Gauge) -> Decoder:
            model = assembly.assemble(config, weights, gauge, gauge.make, torch.float32, CPU, **arguments)
            return PlainDecoder(model, "recompute")

        try:
            with job.making(products, on_gauge, layout="assembled") as make:
                dtype = job.precision.dtype
                return assembly.assemble(config, weights, products, make, dtype, job.options.device, **arguments)
        except assembly.Unmapped:
            if job.precision.quantization:
                raise
            return None


def _adopted(job: Job, config: Any, products: Products) -> Any:
    loaded = _loaded(job, config, assembly.activation_dtype(job.precision.dtype, job.options.device))

    def on_gauge(gauge: calibration.Gauge) -> Decoder:
        return PlainDecoder(assembly.adopt(loaded, gauge, gauge.make, CPU), "recompute")

    with job.making(products, on_gauge, layout="adopted") as make:
        return assembly.adopt(loaded, products, make, job.options.device)


def _loaded(job: Job, config: Any, dtype: torch.dtype) -> Any:
    arguments = pretrained.model_arguments(config)
    return pretrained.load_model(job.checkpoint, dtype, job.options.trust_remote_code, **arguments)


def _paged(job: Job, model: Any, spare_bytes: int) -> Built:
    dtype = job.precision.dtype
    device = job.options.device
    trial = PagedDecoder(model, devices.trial_paged_kernels(dtype, device, job.options.cache_dtype == "int8"))
    trial.forward([ONE_TOKEN])
    capacity = job.capacity(trial.token_bytes, spare_bytes)
    kernels = devices.paged_kernels(partial(PagedDecoder, model), dtype, capacity, device, job.options.threads)
    return Built(PagedDecoder(model, kernels), capacity, trial.token_bytes, kernels)


def _plain(job: Job, model: Any, spare_bytes: int) -> Built:
    feed = job.survey.verdict.feed or probe.choose_feed(model, _noise(job))
    # The model's own cache cannot be measured, so take it for a key and a value of full width in every layer.
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 32)
    width = model.get_input_embeddings().weight.shape[1]
    token_bytes = 2 * layers * width * model.dtype.itemsize
    return Built(PlainDecoder(model, feed), job.capacity(token_bytes, spare_bytes), token_bytes)


def _noise(job: Job) -> torch.dtype:
    """The float whose rounding is as coarse as that of the model's activations."""
    precision = job.precision
    if precision.is_narrow or not precision.dtype.is_floating_point:
        return torch.bfloat16
    return precision.dtype
