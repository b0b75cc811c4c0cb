"""The engine. One thread calls all its methods."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
import torch
from tokenizers import Tokenizer

from adaptive_batching.calls import is_out_of_memory
from adaptive_batching.cost import CostModel
from adaptive_batching.tokens.blocks import BlockPool
from adaptive_batching.tokens.scheduler import Scheduler, Totals
from adaptive_batching.tokens.sequence import Sequence
from adaptive_batching.tokens.step import Chunk, Limits
from bentobelt.decoding import sampling
from bentobelt.engine.messages import Output, Request
from bentobelt.engine.request_state import RequestState
from bentobelt.errors import BentobeltError, Overloaded, brief
from bentobelt.kernels.batch import Span
from bentobelt.kernels.interface import NO_TOKEN
from bentobelt.models.loading import LoadedModel

logger = logging.getLogger(__name__)

NO_MASKS = np.zeros((0, 1), np.int32)


@dataclass
class Report:
    """What a step did. The lists of times are in seconds."""

    outputs: list[Output] = field(default_factory=list)
    sequences: int = 0
    forward_seconds: float = 0.0
    queue_times: list[float] = field(default_factory=list)
    first_token_times: list[float] = field(default_factory=list)
    gaps: list[float] = field(default_factory=list)


class Engine:
    def __init__(
        self, model: LoadedModel, tokenizer: Tokenizer, limits: Limits, clock: Callable[[], float] = time.monotonic
    ) -> None:
        size = model.decoder.block_size
        self.scheduler = Scheduler(
            limits, BlockPool(model.capacity.cache_tokens // size, size, model.decoder.shares_blocks)
        )
        self._model, self._tokenizer, self._clock = model, tokenizer, clock
        self._by_sequence: dict[Sequence, RequestState] = {}
        self._by_request: dict[Request, RequestState] = {}
        self._report = Report()
        self._last_step_ended = clock()

    def warm_up(self) -> None:
        """Run a few shapes of step, so that all is compiled and the scheduler has a first idea of their cost."""
        for number, length in enumerate((2, 2, 16, 48)):
            prompt = [0] * max(1, min(length, self._model.capacity.context - 2))
            self.add(Request(prompt, 2, sampling.SamplingParams(top_k=2), salt=bytes([0, number])))
            self.scheduler.waiting.release(math.inf)
            while self._by_request:
                if error := next((output.error for output in self.step().outputs if output.error), None):
                    raise error
            if number == 0:
                self.scheduler.cost = CostModel(3)
        self.scheduler.totals = Totals()

    def add(self, request: Request) -> None:
        """Its outputs, a refusal included, come from `step`."""
        transcript = RequestState(request, self._tokenizer, self._clock())
        refused = self.scheduler.add(transcript.sequence, transcript.arrived)
        self._by_sequence[transcript.sequence] = self._by_request[request] = transcript
        if refused:
            limit = self.scheduler.limits.max_waiting
            self._fail(
                self._by_sequence[refused], Overloaded(f"the queue is full: {limit} requests are waiting (max_waiting)")
            )
        if refused is not transcript.sequence and not request.wants_prompt_logprobs:
            self._extend(transcript, [])

    def cancel(self, request: Request) -> None:
        """Its slot and blocks are free at once. Harmless if it has ended."""
        if transcript := self._by_request.get(request):
            self._remove(transcript)

    def pause(self, request: Request) -> None:
        """Its reader is behind. It gives up its slot and blocks until `resume`, and its output stays the same."""
        if (transcript := self._by_request.get(request)) and transcript.sequence in self.scheduler.running:
            self.scheduler.pause(transcript.sequence)
            self._model.decoder.forget(transcript.sequence.number)

    def resume(self, request: Request) -> None:
        """Harmless if it is not paused."""
        if transcript := self._by_request.get(request):
            self.scheduler.waiting.resume(transcript.sequence)

    def rest(self) -> float:
        """Seconds until a step has something to do, unless a request is added first."""
        if self.scheduler.running or self._report.outputs or any(self.scheduler.waiting.preempted):
            return 0
        return self.scheduler.waiting.release(self._clock()) if any(self.scheduler.waiting.queues) else math.inf

    @torch.inference_mode()
    def step(self) -> Report:
        started = self._clock()
        chunks = self.scheduler.schedule(started, shared_seconds=started - self._last_step_ended)
        for sequence in self.scheduler.preempted:
            self._model.decoder.forget(sequence.number)
        try:
            drawn = self._compute(chunks) if chunks else None
        except Exception as error:
            if torch.cuda.is_initialized():
                torch.cuda.synchronize()  # raises if the error has broken the device for good
            self._recover(chunks, error)
        else:
            if drawn is not None:
                self._record(chunks, drawn, started)
        self._last_step_ended = self._clock()
        report, self._report = self._report, Report()
        return report

    def _recover(self, chunks: list[Chunk], error: Exception) -> None:
        self.scheduler.rewind(chunks)
        if is_out_of_memory(error) and self.scheduler.shrink(chunks):
            logger.warning("A step ran out of memory, so steps are cut to %d tokens", self.scheduler.step_tokens)
        elif len(chunks) > 1:
            logger.warning("A step failed, so its %d sequences get one each: %s", len(chunks), brief(error))
            self.scheduler.isolate(chunks)
        else:
            self._fail(self._by_sequence[chunks[0].sequence], error)

    def _compute(self, chunks: list[Chunk]) -> dict[RequestState, tuple[int, sampling.Logprob | None]]:
        """Run the model and draw tokens. Nothing that this changes is harmed by doing it again."""
        spans, drawing, rows = [], [], []
        row = 0
        for chunk in chunks:
            sequence = chunk.sequence
            wanted = chunk.stop - chunk.start if sequence.scoring else int(not sequence.pending)
            spans.append(
                Span(sequence.number, sequence.tokens[chunk.start : chunk.stop], chunk.start, sequence.blocks, wanted)
            )
            row += wanted
            if not sequence.pending:
                drawing.append(self._by_sequence[sequence])
                rows.append(row - 1)
        started = self._clock()
        logits = self._model.decoder.forward(spans)
        if logits.is_cuda:
            torch.cuda.synchronize()  # or a step that draws nothing would seem to cost only its launches
        self._report.forward_seconds = self._clock() - started
        if len(rows) < row:
            self._score_prompts(chunks, spans, logits)
            logits = logits[rows]
        return dict(zip(drawing, self._draw(drawing, logits), strict=True)) if drawing else {}

    def _score_prompts(self, chunks: list[Chunk], spans: list[Span], logits: torch.Tensor) -> None:
        for chunk, rows in zip(chunks, logits.split_with_sizes([span.logit_rows for span in spans]), strict=True):
            if chunk.sequence.scoring and (following := chunk.sequence.tokens[chunk.start + 1 : chunk.stop + 1]):
                transcript = self._by_sequence[chunk.sequence]
                counts = [transcript.request.top_logprobs or 0] * len(following)
                transcript.output.prompt_logprobs[chunk.start :] = sampling.score(
                    rows[: len(following)].log_softmax(1), following, counts
                )

    def _draw(self, transcripts: list[RequestState], logits: torch.Tensor) -> list[tuple[int, sampling.Logprob | None]]:
        counts = {
            row: each.request.top_logprobs
            for row, each in enumerate(transcripts)
            if each.request.top_logprobs is not None
        }
        logprobs = logits[list(counts)].log_softmax(1) if counts else logits
        guides = {row: each.request.guide for row, each in enumerate(transcripts) if each.request.guide}
        masks = NO_MASKS
        if guides:
            from bentobelt.decoding import grammar

            masks = grammar.masks(list(guides.values()))
        tokens = sampling.sample(
            self._model.sampler, logits, [each.sampler for each in transcripts], list(guides), masks
        )
        scores = (
            sampling.score(logprobs, [max(0, tokens[row]) for row in counts], list(counts.values())) if counts else []
        )
        score_of = dict(zip(counts, scores, strict=True))
        return [(token, score_of.get(row)) for row, token in enumerate(tokens)]

    def _record(
        self, chunks: list[Chunk], drawn: dict[RequestState, tuple[int, sampling.Logprob | None]], started: float
    ) -> None:
        report, now = self._report, self._clock()
        report.sequences = len(chunks)
        report.queue_times = [
            started - self._by_sequence[each.sequence].arrived for each in chunks if not each.sequence.reached
        ]
        self.scheduler.commit(chunks, now - started)
        for transcript, (token, score) in drawn.items():
            transcript.sequence.scoring = False
            if token == NO_TOKEN or any(math.isnan(each.logprob) for each in transcript.output.prompt_logprobs):
                self._fail(
                    transcript,
                    BentobeltError("the model gave no usable logits: they hold NaN or infinity, or all are ruled out"),
                )
                continue
            times = report.first_token_times if transcript.last_output is None else report.gaps
            times.append(now - (transcript.last_output or transcript.arrived))
            transcript.last_output = now
            transcript.output.logprobs += [score] if score and transcript.request.max_tokens else []
            if self._extend(transcript, [token]):
                report.outputs.append(transcript.take_output())

    def _extend(self, transcript: RequestState, drawn: list[int]) -> bool:
        """Returns whether it goes on. If not, its last output is in the report."""
        try:
            transcript.extend(drawn)
        except Exception as error:
            self._fail(transcript, error)
            return False
        if not transcript.output.finish:
            return True
        self._remove(transcript, completed=True)
        self._report.outputs.append(transcript.take_output())
        return False

    def _fail(self, transcript: RequestState, error: Exception) -> None:
        self._remove(transcript, failed=True)
        self._report.outputs.append(Output(transcript.request, error=error))

    def _remove(self, transcript: RequestState, **how: bool) -> None:
        del self._by_sequence[transcript.sequence], self._by_request[transcript.request]
        self.scheduler.remove(transcript.sequence, **how)
        self._model.decoder.forget(transcript.sequence.number)
