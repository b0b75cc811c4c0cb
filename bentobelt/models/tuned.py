"""The tuned path: the forward pass of Llama and its kin, written once against the kernel interface."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch

from bentobelt.checkpoints.weights import Weights
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import Activation, Adapter, Attention, AttentionState, Kernels, Matrix, Rows, Vector
from bentobelt.lowrank import Update
from bentobelt.models.description import Description, Rotary
from bentobelt.models.interface import Unsupported, check_update
from bentobelt.models.multimodal import TextWeights, text_name
from bentobelt.models.stored import MakeMatrix, StoredMatrix
from bentobelt.quantized import Quantized, Weight

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"


@dataclass(frozen=True)
class Output:
    """How the attention or the MLP ends."""

    matrix: Matrix
    norm_weight: Vector | None


@dataclass(frozen=True)
class Layer:
    attention_norm_weight: Vector
    qkv: Matrix
    attention: AttentionState
    attention_output: Output
    mlp_norm_weight: Vector
    gate_up: Matrix
    mlp_output: Output


class Part(NamedTuple):
    """Where one of the checkpoint's linear layers has gone."""

    matrix: Matrix
    column: int
    shape: tuple[int, ...]


class TunedDecoder:
    shares_blocks = True

    def __init__(
        self, description: Description, weights: Weights, kernels: Kernels, context: int, make: MakeMatrix | None = None
    ) -> None:
        """Without `make`, the kernels get each matrix as it is stored."""
        self.block_size = kernels.block_size
        self._kernels = kernels
        self._description = description
        loader = _Loader(description, TextWeights(weights), kernels, context, make or partial(_as_stored, kernels))
        self._layers = [loader.layer(index) for index in range(description.sizes.layers)]
        # The head is linear, so the logits' scale can go in before it.
        self._norm_weight = loader.norm_weight("model.norm", scale=description.logit_scale)
        self._embedding = loader.matrix(EMBEDDING)
        self._head = loader.matrix(HEAD) if loader.has_own_head() else self._embedding
        self._parts = loader.parts
        self._parts[HEAD] = self._parts.pop(EMBEDDING)._replace(matrix=self._head)
        self._run = kernels.compile(self._logits)

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        return self._run(spans)

    def forget(self, sequence: int) -> None:
        """All state is in the blocks."""

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        by_matrix: dict[Matrix, list[Update]] = {}
        for module, update in updates.items():
            part = self._parts.get(text_name(module))
            check_update(module, update, part.shape if part else None)
            assert part is not None
            by_matrix.setdefault(part.matrix, []).append(update._replace(column=part.column))
        for own in by_matrix.values():
            own.sort(key=lambda update: update.column)
        return self._kernels.adapter(by_matrix)

    def _logits(self) -> Rows:
        kernels = self._kernels
        x = kernels.embed(self._embedding, self._description.embedding_scale)
        for layer in self._layers:
            qkv = kernels.linear(self._norm(x, layer.attention_norm_weight), layer.qkv)
            attended = kernels.attend(qkv, layer.attention)
            if layer is self._layers[-1]:  # the last keys and values are stored, so the other rows are done
                x = kernels.logit_rows(x)
                attended = kernels.logit_rows(attended)
            x = self._add_output(attended, layer.attention_output, add_to=x)

            gated = kernels.linear(self._norm(x, layer.mlp_norm_weight), layer.gate_up)
            x = self._add_output(gated, layer.mlp_output, add_to=x)
        logits = kernels.linear(self._norm(x, self._norm_weight), self._head)
        if self._description.logit_softcap:
            return kernels.softcap(logits, self._description.logit_softcap)
        return logits

    def _norm(self, x: Rows, norm_weight: Vector) -> Rows:
        return self._kernels.norm(x, norm_weight, self._description.norm_eps)

    def _add_output(self, x: Rows, output: Output, add_to: Rows) -> Rows:
        scale = self._description.residual_scale
        if output.norm_weight is None and scale == 1:
            return self._kernels.linear(x, output.matrix, add_to=add_to)
        x = self._kernels.linear(x, output.matrix)
        if output.norm_weight is not None:
            x = self._norm(x, output.norm_weight)
        return self._kernels.add(x, add_to, scale)


def weight_shapes(description: Description) -> dict[str, tuple[int, ...]]:
    """The shape of every weight that a model may have, by the name of its module. A matrix is [outputs, inputs]."""
    sizes = description.sizes
    query_width = sizes.heads * sizes.head_dim
    kv_width = sizes.kv_heads * sizes.head_dim
    in_each_layer = {
        "self_attn.q_proj": (query_width, sizes.hidden),
        "self_attn.k_proj": (kv_width, sizes.hidden),
        "self_attn.v_proj": (kv_width, sizes.hidden),
        "self_attn.qkv_proj": (query_width + 2 * kv_width, sizes.hidden),
        "self_attn.q_norm": (sizes.head_dim,),
        "self_attn.k_norm": (sizes.head_dim,),
        "self_attn.o_proj": (sizes.hidden, query_width),
        "mlp.gate_proj": (sizes.intermediate, sizes.hidden),
        "mlp.up_proj": (sizes.intermediate, sizes.hidden),
        "mlp.gate_up_proj": (2 * sizes.intermediate, sizes.hidden),
        "mlp.down_proj": (sizes.hidden, sizes.intermediate),
        "input_layernorm": (sizes.hidden,),
        "post_attention_layernorm": (sizes.hidden,),
        "pre_feedforward_layernorm": (sizes.hidden,),
        "post_feedforward_layernorm": (sizes.hidden,),
    }
    shapes: dict[str, tuple[int, ...]] = {}
    for index in range(sizes.layers):
        for name, shape in in_each_layer.items():
            shapes[f"model.layers.{index}.{name}"] = shape
    shapes[EMBEDDING] = (sizes.vocabulary, sizes.hidden)
    shapes["model.norm"] = (sizes.hidden,)
    shapes[HEAD] = (sizes.vocabulary, sizes.hidden)
    return shapes


def _as_stored(kernels: Kernels, stored: StoredMatrix) -> Matrix:
    return kernels.matrix(*stored.read(), bias=stored.bias, gate=stored.gate)


class _Loader:
    """Hands weights to the kernels, which trust their shapes, once it has checked those."""

    def __init__(
        self, description: Description, weights: Weights, kernels: Kernels, context: int, make: MakeMatrix
    ) -> None:
        self.parts: dict[str, Part] = {}  # by module
        self._description = description
        self._weights = weights
        self._kernels = kernels
        self._make = make
        self._names = weights.keys()
        self._shapes = weight_shapes(description)
        rotaries = {layer.rotary for layer in description.layers if layer.rotary}
        self._rotary_tables: dict[Rotary, Vector] = {each: kernels.vector(each.table(context)) for each in rotaries}

    def layer(self, index: int) -> Layer:
        description = self._description
        layer = f"model.layers.{index}"
        qkv = [f"{layer}.self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj")]
        gate_up = [f"{layer}.mlp.gate_proj", f"{layer}.mlp.up_proj"]
        if description.fused_weights:
            qkv = [f"{layer}.self_attn.qkv_proj"]
            gate_up = [f"{layer}.mlp.gate_up_proj"]
        after_attention = self.norm_weight(f"{layer}.post_attention_layernorm")
        if description.output_norms:
            before_mlp = self.norm_weight(f"{layer}.pre_feedforward_layernorm")
            after_mlp = self.norm_weight(f"{layer}.post_feedforward_layernorm")
        else:  # the norm of that name is then the MLP's
            before_mlp = after_attention
            after_attention = None
            after_mlp = None
        return Layer(
            attention_norm_weight=self.norm_weight(f"{layer}.input_layernorm"),
            qkv=self.matrix(*qkv),
            attention=self._kernels.attention_state(self._attention(index)),
            attention_output=Output(self.matrix(f"{layer}.self_attn.o_proj"), after_attention),
            mlp_norm_weight=before_mlp,
            gate_up=self.matrix(*gate_up, gate=description.activation),
            mlp_output=Output(self.matrix(f"{layer}.mlp.down_proj"), after_mlp),
        )

    def norm_weight(self, module: str, scale: float = 1.0) -> Vector:
        weight = self._vector(f"{module}.weight", self._shapes[module])
        return self._kernels.vector((weight.float() + self._description.norm_offset) * scale)

    def matrix(self, *modules: str, gate: Activation | None = None) -> Matrix:
        """One matrix from several modules that take the same input. It has the name of the first."""

        def read() -> list[Weight]:
            parts = [self._weight(module) for module in modules]
            if gate and len(parts) == 1:
                half = parts[0].shape[0] // 2
                return [parts[0][:half], parts[0][half:]]
            return parts

        bias = None
        if any(f"{module}.bias" in self._names for module in modules):
            bias = torch.cat([self._vector(f"{module}.bias", self._shapes[module][:1]) for module in modules])
        name = modules[0]
        matrix = self._make(StoredMatrix(name, read, bias, gate, is_table=name in (EMBEDDING, HEAD)))
        column = 0
        for module in modules:
            self.parts[module] = Part(matrix, column, self._shapes[module])
            column += self._shapes[module][0]
        return matrix

    def has_own_head(self) -> bool:
        """A stored head that differs from the embedding is used even if the model is said to tie them."""
        if not self._description.sizes.tied_head:
            return True
        if f"{HEAD}.weight" not in self._names:
            return False
        head = self._weight(HEAD)
        if isinstance(head, Quantized):
            return True
        embedding = self._weight(EMBEDDING)
        return isinstance(embedding, Quantized) or not head.equal(embedding)

    def _attention(self, index: int) -> Attention:
        description = self._description
        layer = description.layers[index]
        query_norm_weight = None
        key_norm_weight = None
        if description.query_key_norm:
            query_norm_weight = self.norm_weight(f"model.layers.{index}.self_attn.q_norm")
            key_norm_weight = self.norm_weight(f"model.layers.{index}.self_attn.k_norm")
        rotary = None
        rotary_dim = description.sizes.head_dim
        if layer.rotary:
            rotary = self._rotary_tables[layer.rotary]
            rotary_dim = layer.rotary.dim
        return Attention(
            heads=description.sizes.heads,
            kv_heads=description.sizes.kv_heads,
            dim=description.sizes.head_dim,
            window=layer.window,
            rotary=rotary,
            query_norm_weight=query_norm_weight,
            key_norm_weight=key_norm_weight,
            eps=description.norm_eps,
            scale=description.attention_scale,
            rotary_dim=rotary_dim,
            softcap=description.attention_softcap,
        )

    def _weight(self, module: str) -> Weight:
        return self._checked(f"{module}.weight", self._shapes[module])

    def _vector(self, name: str, shape: tuple[int, ...]) -> torch.Tensor:
        vector = self._checked(name, shape)
        assert not isinstance(vector, Quantized), "only matrices are quantized"
        return vector

    def _checked(self, name: str, shape: tuple[int, ...]) -> Weight:
        weight = self._weights.get(name)
        if weight is None or weight.shape != shape:
            raise Unsupported(f"its files have no {name} of shape {list(shape)}")
        if isinstance(weight, torch.Tensor) and (weight.itemsize == 1 or not weight.is_floating_point()):
            raise Unsupported(f"its {name} is stored as {weight.dtype}, and nothing says how it was quantized")
        return weight
