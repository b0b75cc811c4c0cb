"""An encoder-decoder, as a decoder whose sequences start with their source.

A source has the first positions of its sequence, up to a block's edge. Those blocks hold the keys and values of each
layer's cross attention. So the scheduler plans, cuts, caches and preempts an encoder's pass as it does a prompt: a span
over a part of those positions does that part of the encoder's work.
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from bentobelt.errors import Unsupported
from bentobelt.families import whisper
from bentobelt.graph import nodes, ops
from bentobelt.graph.program import Program
from bentobelt.kernels.batch import EncoderInput, Span, Texts
from bentobelt.kernels.interface import Adapter, Backend, Capacity, EncoderPass, Forward, LoadedProgram
from bentobelt.loading.tuned import TunedDecoder
from bentobelt.lowrank import Update

LONGEST_SOURCE = 16_384  # where positions are relative, and so set no limit
LONGEST_OUTPUT = 4096

Heads = tuple[tuple[int, int], ...]  # of cross attention, each as a layer and a head in it


@dataclass(frozen=True)
class EncoderFacts:
    longest_source: int
    longest_output: int  # with the decoder's prompt
    mel_bins: int  # 0 if its source is text

    @classmethod
    def of(cls, program: Program) -> "EncoderFacts | None":
        if program.encoder is None:
            return None
        widths = [value.width for value in program.encoder.values if isinstance(value, nodes.Input)]
        longest = (_positions(program.encoder) or LONGEST_SOURCE, _positions(program.decoder) or LONGEST_OUTPUT)
        return cls(*longest, mel_bins=widths[0] // whisper.FRAMES if widths else 0)

    def sample(self, tokens: Sequence[int]) -> NDArray[Any]:
        """A source for checks: these tokens, or a spectrogram of noise that follows from them."""
        if not self.mel_bins:
            return np.array(tokens[: self.longest_source], np.int32)
        shape = (whisper.STRIDE * self.longest_source, self.mel_bins)
        return np.random.default_rng(list(tokens)).uniform(-1, 1, shape).astype(np.float32)

    def input_of(self, source: NDArray[Any]) -> EncoderInput:
        """From tokens, or from a spectrogram."""
        return EncoderInput.of(whisper.rows_of(source) if self.mel_bins else source)


def _positions(program: Program) -> int | None:
    return next((value.count for value in program.values if isinstance(value, nodes.Positions)), None)


def decoder_of(loaded: LoadedProgram, backend: Backend, capacity: Capacity) -> TunedDecoder:
    return (EncoderDecoder if loaded.program.encoder else TunedDecoder)(loaded, backend, capacity)


class EncoderDecoder(TunedDecoder):
    def __init__(self, loaded: LoadedProgram, backend: Backend, capacity: Capacity) -> None:
        super().__init__(loaded, backend, capacity)
        facts = EncoderFacts.of(loaded.program)
        assert facts
        assert loaded.program.encoder
        self.facts = facts
        self._step_tokens = capacity.step_tokens
        self._encoder = backend.compile_encoder(loaded._replace(program=loaded.program.encoder))
        self._passes: dict[int, EncoderPass] = {}  # that have begun, by sequence
        self._queries: dict[Heads, Forward] = {}

    def forward(self, spans: Sequence[Span]) -> torch.Tensor:
        self._encode([span for span in spans if span.start < self._offset(span)])
        decoding = [self._decoders_part(span) for span in spans if span.start + len(span.tokens) > self._offset(span)]
        return self._forward(decoding) if decoding else torch.empty(0, 0)

    def forget(self, sequence: int) -> None:
        self._passes.pop(sequence, None)

    def adapter(self, updates: Mapping[str, Update]) -> Adapter:
        raise Unsupported("an encoder-decoder takes no adapter: merge it into the model")

    def copy_page(self, source: int, target: int) -> None:
        self._backend.copy_page(source, target)

    @torch.inference_mode()
    def cross_scores(self, span: Span, heads: Heads) -> torch.Tensor:
        """[heads, tokens, source], before the softmax. The span is a whole sequence, whose source has been encoded."""
        assert span.source
        own = self._decoders_part(span)
        if heads not in self._queries:
            queries = [self._query(layer, head) for layer, head in heads]
            program = Program.of(functools.reduce(ops.join, queries)).decoder
            self._queries[heads] = self._backend.compile(self._loaded._replace(program=program))
        parts = []
        for start in range(0, len(own.tokens), self._step_tokens):
            tokens = own.tokens[start : start + self._step_tokens]
            parts.append(
                self._queries[heads]([own._replace(tokens=tokens, start=start, logit_count=len(tokens))]).clone()
            )
        blocks = span.tables[0][: span.source.blocks(self.block_size)]
        keys = {layer: self._backend.cached_keys(layer, blocks)[: len(span.source)] for layer in dict(heads)}
        chosen = torch.stack([keys[layer][:, head] for layer, head in heads])
        by_head = torch.cat(parts).view(len(own.tokens), len(heads), -1).transpose(0, 1)
        return by_head @ chosen.mT * self._cross(0).scale

    def _query(self, layer: int, head: int) -> nodes.Value:
        attention = self._cross(layer)
        dim = attention.cache.key_dim
        return ops.split(attention.inputs[0], [dim] * attention.cache.kv_heads)[head]

    def _cross(self, layer: int) -> nodes.Attend:
        return [each for each in self._loaded.program.layers if isinstance(each, nodes.Attend) and each.is_cross][layer]

    def _offset(self, span: Span) -> int:
        return span.source.positions(self.block_size) if span.source else 0

    def _decoders_part(self, span: Span) -> Span:
        start = span.start - self._offset(span)
        return span._replace(tokens=span.tokens[max(0, -start) :], start=max(0, start))

    def _encode(self, spans: list[Span]) -> None:
        """Sources that a step has whole go through together."""
        whole = []
        for span in spans:
            share = (span.start + len(span.tokens)) / self._offset(span)
            begun = self._passes.pop(span.sequence, None)  # and so lost if it fails
            if share >= 1 and begun is None:
                whole.append(span)
                continue
            begun = begun or self._encoder.begin(self._texts([span]))
            begun.advance(share)
            if share < 1:
                self._passes[span.sequence] = begun
        if whole:
            self._encoder.encode(self._texts(whole))

    def _texts(self, spans: list[Span]) -> Texts:
        sources = [span.source.rows for span in spans if span.source]
        within = np.arange(self.block_size, dtype=np.int32)
        slots = [
            (np.array(span.tables[0], np.int32)[:, None] * self.block_size + within).ravel()[: len(source)]
            for span, source in zip(spans, sources, strict=True)
        ]
        return Texts.of(sources, np.concatenate(slots))
