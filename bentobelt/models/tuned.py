"""The tuned path: the Llama family's forward pass, written once against the kernel interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Attention, Kernels, Layer, Matrix, Rows, Vector
from bentobelt.models.interface import Unsupported

FAMILY = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
Weights = Callable[[str], torch.Tensor | None]


def check(config: Any) -> None:
    if config.model_type not in FAMILY:
        raise Unsupported("it is not of the Llama family")
    if getattr(config, "quantization_config", None):
        raise Unsupported("its weights are quantized")
    if config.hidden_act != "silu":
        raise Unsupported(f"its activation is {config.hidden_act}")


def head_dim(config: Any) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def sizes(config: Any) -> tuple[int, int]:
    """How many numbers are in the weights, and in one token's keys and values."""
    heads, kv_heads, layers = config.num_attention_heads, config.num_key_value_heads, config.num_hidden_layers
    layer = 2 * (heads + kv_heads) * head_dim(config) + 3 * config.intermediate_size
    rows = layers * layer + config.vocab_size * (1 if config.tie_word_embeddings else 2)
    return rows * config.hidden_size, 2 * layers * kv_heads * head_dim(config)


def rotary_table(config: Any, context: int) -> torch.Tensor:
    """[context, dim]: cosines, then sines, from the same float32 angles as transformers takes."""
    rope, dim = config.rope_parameters, head_dim(config)
    if rope.get("rope_type", "default") == "default":
        frequencies, gain = 1.0 / rope["rope_theta"] ** (torch.arange(0, dim, 2).float() / dim), 1.0
    else:
        from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

        frequencies, gain = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
    if 2 * len(frequencies) != dim:
        raise Unsupported("it rotates only a part of each head")
    angles = torch.outer(torch.arange(context).float(), frequencies)
    return torch.cat([angles.cos(), angles.sin()], 1) * gain


@dataclass(frozen=True)
class Block:
    attention_gain: Vector
    qkv: Matrix
    attention: Layer
    out: Matrix
    mlp_gain: Vector
    gate_up: Matrix
    down: Matrix


class TunedDecoder:
    shares_blocks = True

    def __init__(self, config: Any, weights: Weights, kernels: Kernels, context: int) -> None:
        self.block_size = kernels.block_size
        self._config, self._kernels = config, kernels
        hidden, vocabulary = config.hidden_size, config.vocab_size
        rotary = kernels.vector(rotary_table(config, context))
        self._blocks = [self._block(weights, index, rotary) for index in range(config.num_hidden_layers)]
        self._gain = kernels.vector(_weight(weights, "model.norm", hidden))
        self._embedding = self._head = self._matrix(weights, hidden, {"model.embed_tokens": vocabulary})
        stored = weights("lm_head.weight")
        differs = stored is not None and not stored.equal(_weight(weights, "model.embed_tokens", vocabulary, hidden))
        if differs or not config.tie_word_embeddings:
            self._head = self._matrix(weights, hidden, {"lm_head": vocabulary})
        self._run = kernels.compile(self._logits)

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        return self._run(spans)

    def forget(self, sequence: int) -> None:
        """All state is in the blocks."""

    def _logits(self) -> Rows:
        kernels, eps = self._kernels, self._config.rms_norm_eps
        x = kernels.embed(self._embedding)
        for block in self._blocks:
            mixed = kernels.attend(
                kernels.linear(kernels.norm(x, block.attention_gain, eps), block.qkv), block.attention
            )
            if block is self._blocks[-1]:  # the last keys and values are stored, so the other rows are done
                x, mixed = kernels.wanted(x), kernels.wanted(mixed)
            x = kernels.linear(mixed, block.out, add_to=x)
            inner = kernels.linear(kernels.norm(x, block.mlp_gain, eps), block.gate_up)
            x = kernels.linear(inner, block.down, add_to=x)
        return kernels.linear(kernels.norm(x, self._gain, eps), self._head)

    def _block(self, weights: Weights, index: int, rotary: Vector) -> Block:
        config, kernels = self._config, self._kernels
        hidden, inner, dim = config.hidden_size, config.intermediate_size, head_dim(config)
        heads, kv_heads = config.num_attention_heads, config.num_key_value_heads
        layer, kinds = f"model.layers.{index}", getattr(config, "layer_types", None)
        slides = config.model_type == "mistral" or (kinds and kinds[index] == "sliding_attention")
        rotates = config.model_type != "smollm3" or config.no_rope_layers[index]
        query_gain, key_gain = (
            kernels.vector(_weight(weights, f"{layer}.self_attn.{part}_norm", dim))
            if config.model_type == "qwen3"
            else None
            for part in "qk"
        )
        window = (config.sliding_window or 0) if slides else 0
        attention = Attention(
            heads, kv_heads, dim, window, rotary if rotates else None, query_gain, key_gain, config.rms_norm_eps
        )
        qkv = {f"{layer}.self_attn.{part}_proj": (heads if part == "q" else kv_heads) * dim for part in "qkv"}
        return Block(
            attention_gain=kernels.vector(_weight(weights, f"{layer}.input_layernorm", hidden)),
            qkv=self._matrix(weights, hidden, qkv),
            attention=kernels.layer(attention),
            out=self._matrix(weights, heads * dim, {f"{layer}.self_attn.o_proj": hidden}),
            mlp_gain=kernels.vector(_weight(weights, f"{layer}.post_attention_layernorm", hidden)),
            gate_up=self._matrix(
                weights, hidden, {f"{layer}.mlp.{part}_proj": inner for part in ("gate", "up")}, gated=True
            ),
            down=self._matrix(weights, inner, {f"{layer}.mlp.down_proj": hidden}),
        )

    def _matrix(self, weights: Weights, inputs: int, parts: dict[str, int], gated: bool = False) -> Matrix:
        biased = weights(f"{next(iter(parts))}.bias") is not None
        bias = (
            torch.cat([_weight(weights, name, size, part="bias") for name, size in parts.items()]) if biased else None
        )
        return self._kernels.matrix(
            *(_weight(weights, name, size, inputs) for name, size in parts.items()), bias=bias, gated=gated
        )


def _weight(weights: Weights, name: str, *shape: int, part: str = "weight") -> torch.Tensor:
    """The kernels trust these shapes."""
    tensor = weights(f"{name}.{part}")
    if tensor is None or tensor.shape != shape:
        raise Unsupported(f"its files have no {name}.{part} of shape {list(shape)}")
    return tensor
