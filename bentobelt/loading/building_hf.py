"""Building a decoder of transformers' modules, for the paged and plain paths."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from bentobelt.checkpoints.multimodal import TextWeights
from bentobelt.hf import assembly, pretrained
from bentobelt.hf.paged import PagedDecoder, declared_caches
from bentobelt.hf.plain import PlainDecoder
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Adapter, Backend, Decoder
from bentobelt.kernels.reference.matrices import results_dtype
from bentobelt.loading import backends, calibration, probe, sizing
from bentobelt.loading.building import Built, Job
from bentobelt.loading.options import CPU
from bentobelt.lowrank import Update

SHORT_STEP_TOKENS = 128


def build_on_modules(job: Job) -> Built:
    options = job.options
    dtype = job.precision.dtype
    config = pretrained.read_config(job.checkpoint, options.trust_remote_code)
    products = None
    if _needs_products(job):
        products = backends.for_products(dtype, options.device, options.threads)
        model = _assembled(job, config, products) or _adopted(job, config, products)
    else:
        model = _loaded(job, config, dtype).to(options.device)
    built = _paged(job, model) if job.info.probed.path == "paged" else _plain(job, model)
    if products and options.device.type == "cpu":
        return replace(built, decoder=lambda capacity: _SparingTorchThreads(built.decoder(capacity)))
    return built


class _SparingTorchThreads:
    """torch's threads spin after each operation, on the cores that our products need. Short steps do without them."""

    def __init__(self, decoder: Decoder) -> None:
        self.block_size = decoder.block_size
        self.windows = decoder.windows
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
    if job.info.probed.against_products:
        return False
    return job.options.device.type == "cpu" or bool(job.precision.is_quantized or job.precision.quantization)


def _assembled(job: Job, config: Any, products: Backend) -> Any:
    """A matrix at a time. None if only transformers can read the files."""
    if job.info.has_own_code:
        return None
    arguments = pretrained.model_arguments(config)
    with job.checkpoint.open_weights() as stored:
        if not stored.keys():
            return None
        weights = TextWeights(stored)

        def observed(observer: calibration.Observer) -> Decoder:
            model = assembly.assemble(config, weights, observer, observer.make, torch.float32, CPU, **arguments)
            return PlainDecoder(model, "recompute")

        try:
            with job.making(products, job.sampled(observed), layout="assembled") as make:
                dtype = job.precision.dtype
                return assembly.assemble(config, weights, products, make, dtype, job.options.device, **arguments)
        except assembly.Unmapped:
            if job.precision.quantization:
                raise
            return None


def _adopted(job: Job, config: Any, products: Backend) -> Any:
    loaded = _loaded(job, config, results_dtype(job.precision.dtype, job.options.device))

    def observed(observer: calibration.Observer) -> Decoder:
        return PlainDecoder(assembly.adopt(loaded, observer, observer.make, CPU), "recompute")

    with job.making(products, job.sampled(observed), layout="adopted") as make:
        return assembly.adopt(loaded, products, make, job.options.device)


def _loaded(job: Job, config: Any, dtype: torch.dtype) -> Any:
    arguments = pretrained.model_arguments(config)
    return pretrained.load_model(job.checkpoint, dtype, job.options.trust_remote_code, **arguments)


def _paged(job: Job, model: Any) -> Built:
    dtype = job.precision.dtype
    caches = declared_caches(model)
    decoder = partial(PagedDecoder, model, caches)
    backend = backends.checked_backend(decoder, dtype, job.options, graphs=False)
    return Built(partial(decoder, backend), backends.cache_size(caches, dtype, job.options), backend)


def _plain(job: Job, model: Any) -> Built:
    feed = job.info.probed.feed or probe.choose_feed(model, _noise(job))
    # The model's own cache cannot be measured, so take it for a key and a value of full width in every layer.
    layers = getattr(model.config.get_text_config(), "num_hidden_layers", 32)
    width = model.get_input_embeddings().weight.shape[1]
    return Built(lambda _: PlainDecoder(model, feed), sizing.CacheSize(2 * layers * width * model.dtype.itemsize))


def _noise(job: Job) -> torch.dtype:
    """The float whose rounding is as coarse as that of the model's activations."""
    precision = job.precision
    if precision.is_quantized or not precision.dtype.is_floating_point:
        return torch.bfloat16
    return precision.dtype
