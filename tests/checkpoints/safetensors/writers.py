"""Tiny quantized checkpoints. Each writer leaves in the model the weights that its files stand for."""

import json

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import pack_to_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.lifecycle.forward import fake_quantize
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file

from tests import tiny

SHAPE = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16}


def build(kind="llama", **changes):
    return tiny.build(kind, **SHAPE | changes)


def edit_json(file, **fields):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | fields))


def edit_tensors(folder, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    change(tensors)
    save_file({name: each.contiguous() for name, each in tensors.items()}, folder / "model.safetensors")


def compressed(model, folder, *groups, ignore=("lm_head",)):
    """Written and rounded by compressed-tensors. A group is a preset's name or the weights' arguments, and targets."""
    config_groups = {}
    for index, (weights, targets) in enumerate(groups):
        if isinstance(weights, str):
            config_groups[weights] = targets
        else:
            config_groups[f"group_{index}"] = {"targets": targets, "weights": weights}
    copy = type(model)(model.config).requires_grad_(False)
    copy.load_state_dict(model.state_dict())
    apply_quantization_config(copy, QuantizationConfig(config_groups=config_groups, ignore=list(ignore)))
    for name, module in copy.named_modules():
        if hasattr(module, "weight_scale"):
            model.get_submodule(name).weight.copy_(_calibrate(module))
    compressor = ModelCompressor.from_pretrained_model(copy)
    compressor.compress_model(copy)
    tiny.save(model, folder)
    save_file({name: each.contiguous() for name, each in copy.state_dict().items()}, folder / "model.safetensors")
    compressor.update_config(folder)
    return folder


def _calibrate(module):
    arguments = module.quantization_scheme.weights
    weight = module.weight
    global_scale = None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    block = arguments.block_structure or (1, arguments.group_size or weight.shape[1])
    if arguments.strategy == "tensor":
        block = weight.shape
    highest = torch.max_pool2d(weight[None], tuple(block), ceil_mode=True)[0]
    lowest = -torch.max_pool2d(-weight[None], tuple(block), ceil_mode=True)[0]
    scale, zero_point = calculate_qparams(lowest, highest, arguments, global_scale)
    module.weight_scale.copy_(scale.view_as(module.weight_scale))
    module.weight_zero_point.copy_(zero_point.view_as(module.weight_zero_point))
    return fake_quantize(weight, module.weight_scale, module.weight_zero_point, arguments, global_scale=global_scale)


def rewritten(model, folder, write, described=None):
    """`write` gives a projection's tensors by the last parts of their names, and the weights that they stand for."""
    tiny.save(model, folder)

    def change(tensors):
        for name, own in _projections(model):
            stored, weight = write(own)
            own.copy_(weight)
            del tensors[f"{name}.weight"]
            tensors |= {f"{name}.{leaf}": tensor for leaf, tensor in stored.items()}

    edit_tensors(folder, change)
    if described:
        edit_json(folder / "config.json", quantization_config=described)
    return folder


def _projections(model):
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and name != "lm_head":
            yield name, module.weight
        elif name.endswith(".experts"):
            stacks = (*module.gate_up_proj.chunk(2, 1), module.down_proj)
            for part, stack in zip(("gate_proj", "up_proj", "down_proj"), stacks, strict=True):
                yield from ((f"{name}.{expert}.{part}", weight) for expert, weight in enumerate(stack))


def _integers(weight, bits, groups, symmetric):
    """Codes [outputs, inputs], then scales and zero points [outputs, groups], then the weights. All are random."""
    grid = (len(weight), int(groups.max()) + 1)
    codes = torch.randint(2**bits, weight.shape)
    scales = ((1 + torch.rand(grid)) * 0.2 / 2**bits).half()
    zeros = torch.full(grid, 2 ** (bits - 1)) if symmetric else torch.randint(2**bits, grid)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales.float()[:, groups]


def pack(codes, bits):
    """Along each row. The library takes signed integers."""
    return pack_to_int32((codes - 2 ** (bits - 1)).to(torch.int8), bits)


def gptq(bits=4, group_size=32, sym=True, desc_act=False, checkpoint_format="gptq", quantizer=None):
    """The arguments of `rewritten` that follow the folder."""

    def write(weight):
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (inputs if group_size == -1 else group_size)
        if desc_act:
            groups = groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs))]
        codes, scales, zeros, weight = _integers(weight, bits, groups, sym)
        words = pack(zeros.T, bits)
        if checkpoint_format == "gptq" and bits != 3:  # a 1 in each code's place, taken from the whole word
            words = words - pack(torch.ones_like(zeros.T), bits)
        elif quantizer:  # which has those of three words in reverse
            words = words - pack(torch.ones(1, 32), bits).flip(1).repeat(1, words.shape[1])[:, : words.shape[1]]
        elif checkpoint_format == "gptq":
            words = pack((zeros.T - 1) % 2**bits, bits)
        stored = {"qweight": pack(codes, bits).T, "qzeros": words, "scales": scales.T}
        return stored | {"g_idx": groups.int()}, weight

    described = {
        "bits": bits,
        "group_size": group_size,
        "sym": sym,
        "desc_act": desc_act,
        "meta": {"quantizer": [quantizer]},
    }
    return write, described | {"quant_method": "gptq", "checkpoint_format": checkpoint_format}


def awq(group_size=32):
    def interleaved(codes):
        return pack(codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)

    def write(weight):
        codes, scales, zeros, weight = _integers(weight, 4, torch.arange(weight.shape[1]) // group_size, False)
        return {"qweight": interleaved(codes), "qzeros": interleaved(zeros), "scales": scales.T}, weight

    return write, {"quant_method": "awq", "bits": 4, "group_size": group_size, "version": "GEMM", "zero_point": True}


def fp8(block=None, leaf="weight_scale", shape=None):
    """Only the function. `shape` is the one that the scales are stored in."""

    def write(weight):
        size = (block[0], block[1] or weight.shape[1]) if block else weight.shape
        scales = torch.max_pool2d(weight.abs()[None], tuple(size), ceil_mode=True)[0] / 448
        spread = torch.kron(scales, torch.ones(size))[: len(weight), : weight.shape[1]]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        stored_scales = scales if shape is None else scales.view(shape)
        return {"weight": codes, leaf: stored_scales, "input_scale": torch.tensor(0.05)}, codes.float() * spread

    return write
