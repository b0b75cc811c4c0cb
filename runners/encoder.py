"""What the runners of text share: loading at the setting `dtype`, the limit on a text, and padded batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Annotated, Any

from pydantic import Field

import bentobelt
from runners.pretrained import follow_dtype, load
from runners.tokens import Row, encode, shortened

Text = Annotated[str, Field(max_length=2**17)]
FEW = Field(max_length=2048, fail_fast=True)
MAX_BATCH = 64  # rows in one pass, where windows or labels make several of one text
SAMPLE = (  # from which int8 learns how large each layer's inputs are
    "Where does the 7:45 ferry stop? It calls at two islands, and a ticket costs $12.50. I loved the trip, but the "
    "coffee was awful! Cells turn sugar into energy. `for row in rows: total += row.price` Le pont est fermé "
    "jusqu'à mardi. Der Vertrag endet am 3. März. 明日は雨が降るでしょう。 Shares fell after the court's ruling."
)


def by_length(characters: Callable[[Any], int] = len, max_size: int = 64) -> bentobelt.Batching:
    """Batches of rows that are about as long. Characters stand in for tokens: they cost nothing to count."""

    def length(row: Any) -> int:
        count = characters(row)
        return min(count, 2048) + count // 64 + 8  # the model may read only the start, but the tokenizer reads it all

    return bentobelt.Batching(max_size=max_size, length=length, max_padded=32768)


class Encoder(bentobelt.Runnable):
    """A text model that follows the setting `dtype`. Where its layers cannot skip padding, a CPU reads texts alone."""

    def __init__(self, model: bentobelt.Model, kind: str) -> None:
        dtype = self.settings.dtype
        stored = "float32" if self.device.type == "cpu" else _dtype_on_gpu(dtype)
        self.tokenizer, network, self.longest = load(self, model, kind, stored)
        self.network = self.prepare(network)
        # A decoder finds a row's end by this token.
        self.pad_token = getattr(self.network.config.get_text_config(), "pad_token_id", None)
        (self.sample,) = encode(self.tokenizer, [SAMPLE])
        self.network, self.takes_batches = follow_dtype(self, self.network, self.read_sample)

    def prepare(self, network: Any) -> Any:
        """What to run of the network that was loaded."""
        return network

    def read_sample(self) -> None:
        self.network(**padded([self.cut(self.sample)], self.pad_token, self.device))

    def count_tokens(self, texts: list[str], *_: Any, **__: Any) -> int:
        return sum(min(len(row), self.longest) for row in encode(self.tokenizer, texts))

    def may_cut(self, truncate: bool | None) -> bool:
        return self.settings.truncate if truncate is None else truncate

    def cut(self, row: Row) -> Row:
        return row.only(shortened(self.tokenizer, row.own, self.longest - row.added))

    def fitted(self, row: Row, truncate: bool | None) -> Row | bentobelt.InvalidRequest:
        """The refusal is for the row's place in the results, where it fails that caller alone."""
        if len(row) <= self.longest:
            return row
        return self.cut(row) if self.may_cut(truncate) else self.too_long(len(row))

    def too_long(self, tokens: int) -> bentobelt.InvalidRequest:
        return bentobelt.InvalidRequest(
            f"it takes {tokens} tokens, and this model's limit is {self.longest}: "
            "send it in parts, or set truncate to true to have its end cut off"
        )

    def outputs(self, rows: Sequence[Row], name: str) -> Iterator[Any]:
        """This output of the network for each row, apart, so that nothing made of it depends on the batch."""
        size = MAX_BATCH if self.takes_batches and self.pad_token is not None else 1
        for batch in self.batches(rows, size):
            if hasattr(self.network, "states"):  # a whole encoder with no head, which needs no padding
                inputs = {key: [row.inputs[key] for row in batch] for key in batch[0].inputs}
                yield from self.network.states(inputs["input_ids"], inputs.get("token_type_ids"))
            else:
                yield from self.network(**padded(batch, self.pad_token, self.device))[name].float()

    def batches(self, rows: Sequence[Row], size: int) -> Iterator[list[Row]]:
        """BART's classifier fails unless its rows have equally many end tokens, and a text can spell one."""
        end = self.tokenizer.eos_token_id if getattr(self.network.config, "is_encoder_decoder", False) else None
        for _, alike in itertools.groupby(rows, lambda row: end is not None and row.inputs["input_ids"].count(end)):
            while batch := list(itertools.islice(alike, size)):
                yield batch


def _dtype_on_gpu(dtype: str) -> str:
    """Some models overflow in float16."""
    import torch

    if dtype in ("float32", "float16", "bfloat16"):
        return dtype
    return "bfloat16" if torch.cuda.is_bf16_supported(including_emulation=False) else "float16"


def padded(rows: Sequence[Row], pad_token: int | None, device: Any) -> dict[str, Any]:
    """As tensors, padded on the right so that no position moves. Under the mask, any token will do."""
    import numpy as np
    import torch

    width = max(1, *map(len, rows))
    tensors = {}
    for name in rows[0].inputs:
        filling = (pad_token or 0) if name == "input_ids" else 0
        filled = np.array([row.inputs[name] + [filling] * (width - len(row)) for row in rows], np.int64)
        tensors[name] = torch.from_numpy(filled).to(device)
    return tensors
