"""The tuned path: the Llama family's forward pass, written once against the kernel interface."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch

from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Activation, Attention, AttentionState, Kernels, Matrix, Rows, Vector
from bentobelt.models.description import Description
from bentobelt.models.interface import Unsupported

Weights = Callable[[str], torch.Tensor | None]  # by transformers' names


@dataclass(frozen=True)
class Layer:
    attention_norm_weight: Vector
    qkv: Matrix
    attention: AttentionState
    out: Matrix
    mlp_norm_weight: Vector
    gate_up: Matrix
    down: Matrix


class TunedDecoder:
    shares_blocks = True

    def __init__(self, description: Description, weights: Weights, kernels: Kernels, context: int) -> None:
        self.block_size = kernels.block_size
        self._kernels = kernels
        self._eps = description.norm_eps
        loader = _Loader(description, weights, kernels)
        rotary = kernels.vector(description.rotary.table(context))
        self._layers = [loader.layer(index, rotary) for index in range(description.sizes.layers)]
        self._norm_weight = loader.vector("model.norm")
        self._embedding = loader.matrix("model.embed_tokens")
        self._head = loader.matrix("lm_head") if loader.has_own_head() else self._embedding
        self._run = kernels.compile(self._logits)

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        return self._run(spans)

    def forget(self, sequence: int) -> None:
        """All state is in the blocks."""

    def _logits(self) -> Rows:
        kernels = self._kernels
        x = kernels.embed(self._embedding)
        for layer in self._layers:
            normed = kernels.norm(x, layer.attention_norm_weight, self._eps)
            qkv = kernels.linear(normed, layer.qkv)
            attended = kernels.attend(qkv, layer.attention)
            if layer is self._layers[-1]:  # the last keys and values are stored, so the other rows are done
                x = kernels.logit_rows(x)
                attended = kernels.logit_rows(attended)
            x = kernels.linear(attended, layer.out, add_to=x)

            normed = kernels.norm(x, layer.mlp_norm_weight, self._eps)
            gated = kernels.linear(normed, layer.gate_up)
            x = kernels.linear(gated, layer.down, add_to=x)
        normed = kernels.norm(x, self._norm_weight, self._eps)
        return kernels.linear(normed, self._head)


def weight_shapes(description: Description) -> dict[str, tuple[int, ...]]:
    """The shape of every weight that a model may have, by the name of its module. A matrix is [outputs, inputs]."""
    sizes = description.sizes
    query_width = sizes.heads * sizes.head_dim
    kv_width = sizes.kv_heads * sizes.head_dim
    in_each_layer = {
        "self_attn.q_proj": (query_width, sizes.hidden),
        "self_attn.k_proj": (kv_width, sizes.hidden),
        "self_attn.v_proj": (kv_width, sizes.hidden),
        "self_attn.q_norm": (sizes.head_dim,),
        "self_attn.k_norm": (sizes.head_dim,),
        "mlp.gate_proj": (sizes.intermediate, sizes.hidden),
        "mlp.up_proj": (sizes.intermediate, sizes.hidden),
        "mlp.down_proj": (sizes.hidden, sizes.intermediate),
        "self_attn.o_proj": (sizes.hidden, query_width),
        "input_layernorm": (sizes.hidden,),
        "post_attention_layernorm": (sizes.hidden,),
    }
    shapes: dict[str, tuple[int, ...]] = {}
    for index in range(sizes.layers):
        for name, shape in in_each_layer.items():
            shapes[f"model.layers.{index}.{name}"] = shape
    shapes["model.embed_tokens"] = (sizes.vocabulary, sizes.hidden)
    shapes["model.norm"] = (sizes.hidden,)
    shapes["lm_head"] = (sizes.vocabulary, sizes.hidden)
    return shapes


class _Loader:
    """Hands weights to the kernels, which trust their shapes, once it has checked those."""

    def __init__(self, description: Description, weights: Weights, kernels: Kernels) -> None:
        self._description = description
        self._weights = weights
        self._kernels = kernels
        self._shapes = weight_shapes(description)

    def layer(self, index: int, rotary: Vector) -> Layer:
        layer = f"model.layers.{index}"
        attention = self._attention(index, rotary)
        return Layer(
            attention_norm_weight=self.vector(f"{layer}.input_layernorm"),
            qkv=self.matrix(f"{layer}.self_attn.q_proj", f"{layer}.self_attn.k_proj", f"{layer}.self_attn.v_proj"),
            attention=self._kernels.attention_state(attention),
            out=self.matrix(f"{layer}.self_attn.o_proj"),
            mlp_norm_weight=self.vector(f"{layer}.post_attention_layernorm"),
            gate_up=self.matrix(f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj", gate="silu"),
            down=self.matrix(f"{layer}.mlp.down_proj"),
        )

    def vector(self, module: str) -> Vector:
        return self._kernels.vector(self._weight(module))

    def matrix(self, *modules: str, gate: Activation | None = None) -> Matrix:
        """One matrix from several modules that take the same input."""
        bias = None
        if self._weights(f"{modules[0]}.bias") is not None:
            bias = torch.cat([self._bias(module) for module in modules])
        parts = [self._weight(module) for module in modules]
        return self._kernels.matrix(*parts, bias=bias, gate=gate)

    def has_own_head(self) -> bool:
        """A stored head that differs from the embedding is used even if the model is said to tie them."""
        if not self._description.sizes.tied_head:
            return True
        stored = self._weights("lm_head.weight")
        return stored is not None and not stored.equal(self._weight("model.embed_tokens"))

    def _attention(self, index: int, rotary: Vector) -> Attention:
        description = self._description
        layer = description.layers[index]
        query_norm_weight = None
        key_norm_weight = None
        if description.query_key_norm:
            query_norm_weight = self.vector(f"model.layers.{index}.self_attn.q_norm")
            key_norm_weight = self.vector(f"model.layers.{index}.self_attn.k_norm")
        return Attention(
            heads=description.sizes.heads,
            kv_heads=description.sizes.kv_heads,
            dim=description.sizes.head_dim,
            window=layer.window,
            rotary=rotary if layer.rotates else None,
            query_norm_weight=query_norm_weight,
            key_norm_weight=key_norm_weight,
            eps=description.norm_eps,
            scale=description.sizes.head_dim**-0.5,
            rotary_dim=description.sizes.head_dim,
        )

    def _weight(self, module: str) -> torch.Tensor:
        return self._checked(f"{module}.weight", self._shapes[module])

    def _bias(self, module: str) -> torch.Tensor:
        outputs, _ = self._shapes[module]
        return self._checked(f"{module}.bias", (outputs,))

    def _checked(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        tensor = self._weights(name)
        if tensor is None or tensor.shape != shape:
            raise Unsupported(f"its files have no {name} of shape {list(shape)}")
        return tensor
