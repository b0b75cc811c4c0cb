"""Running an encoder as graphs: its texts are padded to the next of a few sizes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from bentobelt.kernels.batch import Texts
from bentobelt.kernels.cuda.graphs import Record
from bentobelt.kernels.interface import EncoderPass, LoadedProgram
from bentobelt.kernels.reference.backend import ReferenceBackend
from bentobelt.kernels.reference.encoder import MAX_GRAPH_ROWS, GraphPadding, PackedTexts, ReferenceEncoder

ROWS = (32, 64, 128, 256, 512, 768, 1024, 1536, MAX_GRAPH_ROWS)
MAX_TEXTS = 64


class GraphedEncoder(ReferenceEncoder):
    """A size's graph is captured when it is first needed. Texts that fit none, and passes in shares, run eagerly."""

    def __init__(self, backend: ReferenceBackend, loaded: LoadedProgram, record: Record) -> None:
        super().__init__(backend, loaded)
        self._record = record
        self._graphs: dict[int, _Graph] = {}  # by their rows

    def begin(self, text: Texts) -> EncoderPass:
        rows = next((size for size in ROWS if size >= len(text.rows)), None)
        if rows is None or len(text.lengths) > MAX_TEXTS or text.seen or text.bias is not None:
            return super().begin(text)
        return _GraphedPass(self, text, rows)

    def begin_eagerly(self, text: Texts) -> EncoderPass:
        return super().begin(text)

    @torch.inference_mode()
    def replay(self, texts: Texts, rows: int) -> Tensor:
        backend = self._backend
        spare_slot = backend.spare_page * backend.block_size if self._loaded.layers else 0
        padding = GraphPadding(rows, min(rows, MAX_TEXTS + rows // backend.run_length), spare_slot)
        packed = PackedTexts.of(texts, backend.device, backend.run_length, padding)
        if rows not in self._graphs:
            fixed = packed._replace(rows=packed.rows.new_zeros(rows, *packed.rows.shape[1:]))

            def run() -> Tensor:
                whole = self._pass(fixed)
                whole.advance(1)
                return whole.result

            self._graphs[rows] = _Graph(fixed, self._record(run), list(backend.rotary_tables.values()))
        graph = self._graphs[rows]
        graph.fixed.rows[: len(texts.rows)] = packed.rows
        graph.fixed.indices.copy_(packed.indices)
        return graph.replay()[: len(texts.rows)].clone()


class _Graph(NamedTuple):
    fixed: PackedTexts  # its inputs
    replay: Callable[[], Tensor]
    rotary_tables: list[Tensor]  # that it reads, though the backend may since have made longer ones


class _GraphedPass:
    def __init__(self, encoder: GraphedEncoder, text: Texts, rows: int) -> None:
        self.result: Tensor
        self._encoder = encoder
        self._text = text
        self._rows = rows
        self._in_shares: EncoderPass | None = None

    def advance(self, share: float) -> None:
        if share >= 1 and self._in_shares is None:
            self.result = self._encoder.replay(self._text, self._rows)
            return
        self._in_shares = self._in_shares or self._encoder.begin_eagerly(self._text)
        self._in_shares.advance(share)
        if share >= 1:
            self.result = self._in_shares.result
