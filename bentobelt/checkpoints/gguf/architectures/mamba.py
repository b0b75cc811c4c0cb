"""The Mamba-2 mixer, which Granite and Nemotron share."""

from typing import NamedTuple

from bentobelt.checkpoints.gguf.architectures import parts
from bentobelt.checkpoints.gguf.index import Conversion
from bentobelt.checkpoints.gguf.layout import Place, Places
from bentobelt.checkpoints.gguf.source import Source


class Mamba(NamedTuple):
    hidden: int
    heads: int
    head_dim: int
    groups: int
    state: int
    taps: int
    has_conv_bias: bool

    @classmethod
    def read(cls, source: Source) -> "Mamba":
        metadata = source.metadata
        heads = metadata.whole("ssm.time_step_rank")
        groups = metadata.whole("ssm.group_count")
        head_dim, left_over = divmod(metadata.whole("ssm.inner_size"), heads)
        if left_over or heads % groups:
            raise metadata.refusal("ssm.time_step_rank")
        return cls(
            metadata.whole("embedding_length"),
            heads,
            head_dim,
            groups,
            state=metadata.whole("ssm.state_size"),
            taps=metadata.whole("ssm.conv_kernel"),
            has_conv_bias=source.any_layer_has("ssm_conv1d.bias"),
        )

    def places(self, module: str) -> Places:
        inner = self.heads * self.head_dim
        channels = inner + 2 * self.groups * self.state
        convolution = Conversion(original_shape=(channels, 1, self.taps))
        by_head = Conversion(original_shape=(self.heads,))
        norm = Conversion(original_shape=(inner,))
        places = [
            *parts.linear("ssm_in", f"{module}.in_proj", (inner + channels + self.heads, self.hidden)),
            Place("ssm_conv1d.weight", f"{module}.conv1d.weight", (channels, self.taps), convolution),
            Place("ssm_dt.bias", f"{module}.dt_bias", (self.heads,)),
            Place("ssm_a", f"{module}.A_log", (self.heads, 1), by_head._replace(is_negated_exp=True)),
            Place("ssm_d", f"{module}.D", (self.heads, 1), by_head),
            Place("ssm_norm.weight", f"{module}.norm.weight", (self.groups, inner // self.groups), norm),
            *parts.linear("ssm_out", f"{module}.out_proj", (self.hidden, inner)),
        ]
        if self.has_conv_bias:
            places.append(Place("ssm_conv1d.bias", f"{module}.conv1d.bias", (channels,)))
        return places
