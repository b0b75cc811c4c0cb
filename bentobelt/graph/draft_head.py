"""The two programs of a model that has a draft head, for multi-token prediction (MTP).

A head is one more layer. From a token and the model's last hidden state before that token, it predicts the next. Its
keys and values lie at that token's position, in the model's own blocks. Every step of the model stores them, so a block
from the prefix cache has them too.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from bentobelt.graph import nodes
from bentobelt.graph.nodes import Value
from bentobelt.graph.program import Program

Layer = Callable[[Value, Value], Value]  # from embeddings and the hidden states before them, to its own hidden states


class HeadPrograms(NamedTuple):
    model: Program  # it also keeps its hidden states, and fills the head's cache
    head: Program  # for one token of each sequence

    @classmethod
    def of(cls, logits: Value, layer: Layer) -> "HeadPrograms":
        """`logits` must be one product of the model's last hidden states. The `layer` attends once."""
        (hidden,) = logits.inputs
        (embedded,) = (value for value in Program.of(logits).values if isinstance(value, nodes.Embed))
        width = hidden.width

        kept = nodes.KeepHidden((hidden,), width)
        *_, attend = Program.of(layer(embedded, nodes.PreviousHidden((kept,), width))).layers
        assert isinstance(attend, nodes.Attend)
        stored = replace(attend, width=attend.inputs[0].width, only_stores=True)
        model = Program.of(replace(logits, inputs=(nodes.LogitRows((kept, stored), width),)))

        drafted = nodes.KeepHidden((layer(embedded, nodes.PreviousHidden((), width)),), width)
        return cls(model, Program.of_decoder(replace(logits, inputs=(drafted,))))

    @property
    def weight_count(self) -> int:
        """Of the head alone, which shares the model's tables."""
        return self.head.weight_counts.layers
