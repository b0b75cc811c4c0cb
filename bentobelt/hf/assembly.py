"""A transformers language model whose matrices are on our kernels."""

import copy
import itertools
import re
from typing import Any

import torch
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.pytorch_utils import Conv1D

from bentobelt.checkpoints.source import Source
from bentobelt.checkpoints.source import Unmapped as Unmapped
from bentobelt.checkpoints.weights import Weights
from bentobelt.hf import naming
from bentobelt.hf.replacements.packing import Packing
from bentobelt.kernels.interface import Backend
from bentobelt.kernels.reference.matrices import results_dtype
from bentobelt.kernels.stored import MakeMatrix


def assemble(
    config: Any,
    weights: Weights,
    backend: Backend,
    make: MakeMatrix,
    dtype: torch.dtype,
    device: torch.device,
    **extra: Any,
) -> Any:
    """Built empty and filled a matrix at a time. `extra` goes to transformers, as for `from_pretrained`.

    Raises Unmapped if a weight is not found, and Unsupported if one has the wrong shape.
    """
    dtype = results_dtype(dtype, device)
    config = copy.deepcopy(config)  # transformers writes its dtype and attention there
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=dtype, **extra)
    source = Source(weights, naming.stored_names(model, weights))
    places = {module: name for name, module in model.named_modules()}
    _compute_buffers(model, device)
    _pack(model, source, backend, make, device)
    _fill(model, places, source, dtype, device)
    return _finished(model, dtype, device)


def adopt(loaded: Any, backend: Backend, make: MakeMatrix, device: torch.device) -> Any:
    """The same of a model that transformers has loaded on the CPU, in the activations' dtype.

    That model keeps its matrices, so it can be adopted again. One that a quantizer has loaded is only moved.
    """
    if getattr(loaded, "hf_quantizer", None):
        return loaded.to(device)
    shared = {id(tensor): _alias(tensor) for tensor in itertools.chain(loaded.parameters(), loaded.buffers())}
    model = copy.deepcopy(loaded, shared)
    parameters = dict(loaded.named_parameters(remove_duplicate=False))
    first_names = {id(parameter): name for name, parameter in loaded.named_parameters()}
    stored_names = {name: first_names[id(parameter)] for name, parameter in parameters.items()}
    weights = {name: parameter.detach() for name, parameter in parameters.items()}
    _pack(model, Source(weights, stored_names), backend, make, device)
    return _finished(model.to(device), loaded.dtype, device)


def _alias(tensor: torch.Tensor) -> torch.Tensor:
    """The same memory. Moving it to another device leaves `tensor` where it is."""
    return nn.Parameter(tensor.detach(), requires_grad=False) if isinstance(tensor, nn.Parameter) else tensor


def _compute_buffers(model: Any, device: torch.device) -> None:
    """Those that no file holds, such as rotary frequencies. The parameters are on the meta device, so cost nothing."""
    stored = model.state_dict().keys()
    for name, buffer in list(model.named_buffers(remove_duplicate=False)):
        if name not in stored:
            owner, _, attribute = name.rpartition(".")
            setattr(model.get_submodule(owner), attribute, torch.zeros_like(buffer, device=device))
    model.initialize_weights()


def _pack(model: Any, source: Source, backend: Backend, make: MakeMatrix, device: torch.device) -> None:
    embedding = model.get_input_embeddings()
    vocabulary = getattr(embedding, "num_embeddings", None)
    tables = [module for module in model.modules() if getattr(module, "num_embeddings", -1) == vocabulary]
    tables.append(model.get_output_embeddings())
    kept = [module for name, module in model.named_modules() if _stays_float32(model, name, model.dtype)]
    Packing(source, backend, make, device).replace_modules(model, tables, kept)


def _fill(model: Any, places: dict[nn.Module, str], source: Source, dtype: torch.dtype, device: torch.device) -> None:
    """Read all that is not packed. `places` are the modules' names from before replacements took some of them in."""
    persistent = model.state_dict().keys()
    for path, module in model.named_modules():
        own = itertools.chain(module.named_parameters(recurse=False), module.named_buffers(recurse=False))
        for attribute, empty in list(own):
            if f"{path}.{attribute}".removeprefix(".") not in persistent:
                continue
            name = f"{places.get(module, path)}.{attribute}".removeprefix(".")
            stored = source.floats(name, empty.shape, transposed=isinstance(module, Conv1D))
            own_dtype = torch.float32 if _stays_float32(model, name, dtype) else empty.dtype
            filled = stored.to(device, own_dtype, copy=True)
            if isinstance(empty, nn.Parameter):
                filled = nn.Parameter(filled, requires_grad=False)
            setattr(module, attribute, filled)


def _stays_float32(model: Any, name: str, dtype: torch.dtype) -> bool:
    """A model's class names the weights that 16 bits would harm."""
    patterns: list[str] = []
    if dtype != torch.float32:
        patterns += getattr(model, "_keep_in_fp32_modules_strict", None) or ()
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def _finished(model: Any, dtype: torch.dtype, device: torch.device) -> Any:
    # transformers takes a model's dtype and device from its first parameter, and there may be none left.
    model.register_parameter("no_weights", nn.Parameter(torch.empty(0, dtype=dtype, device=device)))
    return model.eval().requires_grad_(False)
