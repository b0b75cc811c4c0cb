"""All the memory that a model will take on its device, and how much of it must stay in RAM if that is too much."""

from dataclasses import replace
from functools import cached_property

import torch

from bentobelt import machine
from bentobelt.checkpoints.checkpoint import Checkpoint
from bentobelt.errors import Unsupported
from bentobelt.graph.nodes import Module
from bentobelt.graph.program import Program
from bentobelt.loading import backends, precision, profiling, sizing, weight_sizes
from bentobelt.loading.inspection import ModelInfo
from bentobelt.loading.offload import Offload, Offloadable
from bentobelt.loading.options import CPU, LoadOptions
from bentobelt.loading.precision import Precision
from bentobelt.loading.vision import Vision
from bentobelt.machine import in_words
from bentobelt.memory import Need

CUT_CACHE_TOKENS = 32_768  # that a cut leaves room for, unless a setting says how many
CUT_CACHE_SHARE = 0.25  # of the GPU, beyond which those tokens give way to weights
RAM_SHARE = 0.9  # of what is free, that weights may take


class Footprint:
    """It reads no weights."""

    def __init__(
        self, checkpoint: Checkpoint, info: ModelInfo, held: Precision, vision: Vision | None, options: LoadOptions
    ) -> None:
        self.context = min(info.context, options.context or info.context)
        self._checkpoint = checkpoint
        self._info = info
        self._held = held
        self._vision = vision
        self._options = options
        self._programs: list[Program] = list(info.with_head or filter(None, [info.program]))
        self._modules = list(dict.fromkeys(module for program in self._programs for module in program.modules))
        self._stored_bits = weight_sizes.stored_bits(self._modules, checkpoint, vision.stored_bytes if vision else 0)
        self.weight_bytes = self._weight_bytes(held)  # as if all were on the device

    @cached_property
    def cache(self) -> sizing.CacheSize | None:
        """Only on the tuned path is it known before the weights are loaded."""
        if not self._programs:
            return None
        program = self._programs[0]
        return backends.cache_size(program.caches, self._held.dtype, self._options, program.state_size)

    @cached_property
    def working_bytes(self) -> int:
        """What a GPU keeps free for a step, and for an image."""
        if self._options.device.type == "cpu" or not self._programs:
            return 0
        for_images = self._vision.working_bytes(self._options.image_tokens) if self._vision else 0
        return for_images + profiling.expected_bytes(self._programs, self._held, self.context, self._options)

    @cached_property
    def host_precision(self) -> Precision:
        return precision.choose(self._info, self._checkpoint.quantization(), replace(self._options, device=CPU))

    @property
    def need(self) -> Need:
        """The least is with all in RAM that can be there."""
        if not self._chooses_cut:
            return self._need_with(self._stated_layers)
        return replace(self._need_with(0), least=self._need_with(self._most_layers()).least)

    def offload(self, room: int) -> Offload | None:
        """As little as lets it fit in `room` on its device. Raises Unsupported if nothing does."""
        count = self._fewest_layers(room) if self._chooses_cut else self._stated_layers
        need = self._need_with(count)
        found = self._offload(count) if count else None
        if found and count > self._most_layers():
            raise Unsupported(
                f"with cpu_layers {count}, its weights take {in_words(found.host_bytes)} of RAM, "
                f"and {in_words(machine.free_memory())} are free"
            )
        if need.least > room:
            in_ram = f", even with {in_words(found.host_bytes)} of them in RAM" if found else ""
            raise Unsupported(
                f"its weights take {in_words(self.weight_bytes)} in {self._held}, which leaves no room for a "
                f"KV cache in the {in_words(room)} free on {self._options.device}{in_ram}: {need.advice(room)}"
            )
        return found

    def fitting_context(self, room: int) -> int | None:
        """0 if it does not fit, and None if that is not known before it is loaded."""
        try:
            offload = self.offload(room)
            if self.cache is None:
                return None
            spare = room - (offload.device_bytes if offload else self.weight_bytes) - self.working_bytes
            return sizing.capacity(self.cache, self.context, self._options, spare, is_profiled=True).context
        except Unsupported:
            return 0

    @cached_property
    def _offloadable(self) -> Offloadable:
        may_cut = self._options.device.type != "cpu" and not self._info.encoder
        return Offloadable.of(self._programs if may_cut else [])

    @property
    def _chooses_cut(self) -> bool:
        return self._options.cpu_layers is None and bool(self._offloadable.layers)

    @property
    def _stated_layers(self) -> int:
        return min(self._options.cpu_layers or 0, len(self._offloadable.layers))

    def _fewest_layers(self, room: int) -> int:
        """A model that fits with a short context is not cut for a longer one, unless a setting asks for that."""
        cache, options = self.cache, self._options
        assert cache

        def cache_bytes(context: int) -> int:
            tokens = options.cache_tokens or cache.tokens_for(context, options.step_tokens)
            return sizing.room_for(tokens, cache, options)

        enough = cache_bytes(self.context if options.context else min(self.context, sizing.ENOUGH_TOKENS))
        if self._need_with(0).least + enough <= room:
            return 0
        wanted = max(enough, min(cache_bytes(min(self.context, CUT_CACHE_TOKENS)), int(CUT_CACHE_SHARE * room)))
        most = self._most_layers()
        return next((count for count in range(most) if self._need_with(count).least + wanted <= room), most)

    def _most_layers(self) -> int:
        """That RAM has room for."""
        free = RAM_SHARE * machine.free_memory()
        counts = range(len(self._offloadable.layers), -1, -1)
        return next(count for count in counts if self._offload(count).host_bytes <= free)

    def _offload(self, count: int) -> Offload:
        modules = self._offloadable.modules(count)
        on_host = sum(self._sizes_on_host[module] for module in modules)
        on_device = self.weight_bytes - sum(self._sizes[module] for module in modules)
        names = frozenset(module.name for module in modules)
        return Offload(count, len(self._offloadable.layers), self._offloadable.are_experts, names, on_host, on_device)

    def _need_with(self, count: int) -> Need:
        need = sizing.need(self._offload(count).device_bytes, self._by_dtype, self.cache, self.context, self._options)
        return need.plus(self.working_bytes)

    @cached_property
    def _sizes(self) -> dict[Module, int]:
        return weight_sizes.module_bytes(self._modules, self._stored_bits, self._held)

    @cached_property
    def _sizes_on_host(self) -> dict[Module, int]:
        return weight_sizes.module_bytes(self._modules, self._stored_bits, self.host_precision)

    @cached_property
    def _by_dtype(self) -> dict[str, int]:
        if self._info.weights is None or self._info.probed.against_products:
            return {}
        smaller = {
            name: replace(self._held, rounding_bits=bits, dequantizes=False)
            for name, bits in precision.ROUNDED_BITS.items()
        }
        if not self._chooses_cut:
            return {name: self._weight_bytes(held) for name, held in smaller.items()}
        sizes = {}
        for name, held in smaller.items():  # with all in RAM that can then be there
            other = Footprint(self._checkpoint, self._info, held, self._vision, replace(self._options, dtype=name))
            sizes[name] = other._offload(other._most_layers()).device_bytes
        return sizes

    def _weight_bytes(self, held: Precision) -> int:
        if not self._programs:
            counts = None if self._info.has_foreign_quantization else self._info.weights
            return weight_sizes.without_a_program(counts, self._checkpoint, held)
        small = {each for program in self._programs for each in program.parameters}
        floats = sum(torch.Size(each.shape).numel() for each in small) + sum(
            norm.size for norm in self._programs[0].norms
        )
        matrices = sum(weight_sizes.module_bytes(self._modules, self._stored_bits, held).values())
        tower = self._vision.held_bytes(held) if self._vision else 0
        return matrices + floats * torch.float32.itemsize + tower
