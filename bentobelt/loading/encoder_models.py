"""The replacement for a whole base model of transformers, which runs its family's program on texts with no padding."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from bentobelt.errors import Unsupported
from bentobelt.families import encoders
from bentobelt.graph.program import Program
from bentobelt.hf.replacements.linear import is_altered
from bentobelt.kernels.batch import Texts
from bentobelt.kernels.cpu.lowering import MAX_TEXT
from bentobelt.kernels.interface import Encoder
from bentobelt.kernels.transfers import to_device


def program_of(model: Any) -> Program | None:
    """None unless it is a base model that has a family, just as transformers made it."""
    is_base = type(model).__module__.startswith("transformers.") and getattr(model, "base_model", None) is model
    is_base = is_base and type(model).__name__.endswith("Model")  # as BART's encoder alone is not
    if not is_base or model.config.model_type not in encoders.MODEL_TYPES or any(map(is_altered, model.modules())):
        return None
    try:
        return encoders.record(model.config)
    except Unsupported:
        return None


class PackedModel(nn.Module):
    """It gives the last hidden states, and the pooler's output. A position that the mask hides gets zeros."""

    def __init__(self, original: Any, encoder: Encoder, lock: threading.Lock, on_gpu: bool = False) -> None:
        super().__init__()
        self.config = original.config
        self.pooler = getattr(original, "pooler", None)
        self.embeddings = original.embeddings if self.config.model_type in encoders.BERTS else None
        self.tables = None
        if self.config.model_type == "bart":
            stacks = (original.encoder, original.decoder)
            self.tables = nn.ModuleList(table for each in stacks for table in (each.embed_tokens, each.embed_positions))
        self._no_rows: Tensor = next(original.parameters()).new_zeros(0, self.config.hidden_size)
        self._no_rows = self._no_rows if on_gpu else self._no_rows.float()
        self._encoder = encoder
        self._lock = lock
        self._on_gpu = on_gpu  # or else NumPy moves the rows about, since torch's copies would wake its threads

    @property
    def base_model(self) -> "PackedModel":
        return self

    def states(self, tokens: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None = None) -> list[Tensor]:
        """The last hidden states of each text, from its token ids and any token type ids. An empty one has zeros."""
        lengths = [len(text) for text in tokens]
        positions = np.concatenate([np.arange(length, dtype=np.int32) for length in lengths])
        rows = self._encode(_joined(tokens), None if types is None else _joined(types), positions, lengths)
        return [own if own.shape[0] else rows.new_zeros(1, rows.shape[1]) for own in rows.float().split(lengths)]

    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, token_type_ids: Tensor | None = None, **more: Any
    ) -> Any:
        from transformers.modeling_outputs import BaseModelOutputWithPoolingAndCrossAttentions, Seq2SeqModelOutput

        for name, value in more.items():
            if value is not None and value is not False and name != "return_dict":
                raise ValueError(f"a whole accelerated encoder takes no {name}")
        is_seen = np.ones(input_ids.shape, bool) if attention_mask is None else attention_mask.numpy(force=True) != 0
        if is_seen.shape != input_ids.shape or (is_seen[:, 1:] > is_seen[:, :-1]).any():
            raise ValueError("a whole accelerated encoder takes a mask of padding on the right, and no other")
        types = None if token_type_ids is None else token_type_ids.numpy(force=True)[is_seen]
        positions = is_seen.nonzero()[1].astype(np.int32)
        rows = self._encode(input_ids.numpy(force=True)[is_seen], types, positions, is_seen.sum(1).tolist())
        states: Any
        if self._on_gpu:
            states = rows.new_zeros(*is_seen.shape, rows.shape[1])
            states.flatten(0, 1)[to_device(np.flatnonzero(is_seen), rows.device)] = rows
        else:
            padded = np.zeros((*is_seen.shape, rows.shape[1]), np.float32)
            padded[is_seen] = rows.numpy()
            states = torch.from_numpy(padded)
        if self.tables is not None:
            return Seq2SeqModelOutput(last_hidden_state=states)
        pooled = None if self.pooler is None else self.pooler(states)
        return BaseModelOutputWithPoolingAndCrossAttentions(last_hidden_state=states, pooler_output=pooled)

    def _encode(
        self, tokens: NDArray[Any], types: NDArray[Any] | None, positions: NDArray[np.int32], lengths: list[int]
    ) -> Tensor:
        if not len(tokens):
            return self._no_rows
        if tokens.min() < 0 or tokens.max() >= self.config.vocab_size:  # the kernels check no bounds
            raise IndexError(f"a token is outside the vocabulary of {self.config.vocab_size}")
        if max(lengths) > MAX_TEXT:
            raise ValueError(f"a text has {max(lengths)} tokens, over the limit of {MAX_TEXT}")
        rows: Any = tokens.astype(np.int32)
        if self.embeddings is not None:
            rows = self._embed_as_bert(tokens, types, positions)
        elif self.tables is not None:
            later = np.where(positions == 0, self.config.decoder_start_token_id, np.roll(tokens, 1))
            halves = [
                self._embed_as_bart(self.tables[:2], tokens, positions),
                self._embed_as_bart(self.tables[2:], later, positions),
            ]
            rows = torch.cat(halves, 1) if self._on_gpu else np.concatenate(halves, 1)
        with self._lock:
            return self._encoder.encode(Texts(rows, [length for length in lengths if length], positions))

    def _embed_as_bert(self, tokens: NDArray[Any], types: NDArray[Any] | None, positions: NDArray[Any]) -> Any:
        """The sum of BERT's embeddings, before its norm."""
        tables: Any = self.embeddings
        padding = tables.position_embeddings.padding_idx
        if padding is not None:  # RoBERTa numbers a text's other tokens from the one after that, and its padding as it
            counts = np.cumsum(tokens != padding)
            before = (counts - (tokens != padding))[np.arange(len(tokens)) - positions]
            positions = padding + (counts - before) * (tokens != padding)
        rows = self._rows(tables.word_embeddings, tokens)
        if hasattr(tables, "token_type_embeddings"):
            has_types = types is not None and types.any()
            rows += self._rows(tables.token_type_embeddings, np.array(types if has_types else [0]))
        rows += self._rows(tables.position_embeddings, positions)
        return rows

    def _embed_as_bart(self, tables: Any, tokens: NDArray[Any], positions: NDArray[Any]) -> Any:
        words, places = tables
        return self._rows(words, tokens) * float(words.embed_scale) + self._rows(places, positions + places.offset)

    def _rows(self, table: nn.Embedding, numbers: NDArray[Any]) -> Any:
        """In float32."""
        weight = table.weight.detach()
        if not self._on_gpu:
            return weight.numpy()[numbers].astype(np.float32, copy=False)
        if numbers.max() >= len(weight):  # on a GPU that would break the device for good
            raise IndexError(f"a position or a type is outside its table of {len(weight)}")
        return weight[to_device(numbers.astype(np.int64), weight.device)].float()


def _joined(texts: Sequence[Sequence[int]]) -> NDArray[np.int64]:
    return np.fromiter(itertools.chain.from_iterable(texts), np.int64)
