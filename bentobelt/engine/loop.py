"""The engine. One thread calls all its methods."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from tokenizers import Tokenizer

from adaptive_batching.calls import is_out_of_memory
from adaptive_batching.tokens.cache.blocks import BlockPool
from adaptive_batching.tokens.cache.manager import CacheManager
from adaptive_batching.tokens.limits import Limits
from adaptive_batching.tokens.plan import Plan
from adaptive_batching.tokens.scheduler import Scheduler
from adaptive_batching.tokens.stats import Totals
from bentobelt.decoding.sampling import SamplingParams
from bentobelt.engine.beams import Beams
from bentobelt.engine.executor import Execution, Executor, StepResult
from bentobelt.engine.messages import Output, Report, Request
from bentobelt.engine.request_state import BASE, LoadedAdapter, RequestState
from bentobelt.engine.speculation.speculator import Speculator
from bentobelt.errors import BentobeltError, Overloaded, StartupError, UnknownModel, Unsupported, brief
from bentobelt.loading.encoder_decoder import EncoderDecoder
from bentobelt.loading.loader import LoadedModel
from bentobelt.lowrank import AdapterWeights

logger = logging.getLogger(__name__)

WARM_UP_PROMPT = 32  # tokens
MORE_WARM_UP_PROMPTS = (2, 16, 48)
QUICK_STEP_SECONDS = 0.01


@dataclass(frozen=True)
class _StepInFlight:
    """A step that has been launched, and is yet to be committed."""

    plan: Plan
    execution: Execution


class Engine:
    def __init__(
        self,
        model: LoadedModel,
        tokenizer: Tokenizer,
        limits: Limits,
        clock: Callable[[], float] = time.monotonic,
        speculator: Speculator | None = None,
    ) -> None:
        """With no `speculator`, nothing is drafted."""
        decoder = model.decoder
        pool = BlockPool(model.capacity.cache_tokens // decoder.block_size * len(decoder.windows), decoder.block_size)
        cache = CacheManager(
            pool, decoder.windows, limits.step_tokens, decoder.shares_blocks, model.capacity.state_slots
        )
        self.scheduler = Scheduler(limits, cache, model.sparsity, model.images.kept_tokens if model.images else 0)
        self._model = model
        self._executor = Executor(model, clock)
        self._speculator = speculator
        self._tokenizer = tokenizer
        self._clock = clock
        self._state_of_sequence: dict[int, RequestState] = {}
        self._state_of_request: dict[Request, RequestState] = {}
        self._beams: dict[Request, Beams] = {}
        self._adapters: dict[str, LoadedAdapter] = {}  # by name
        self._report = Report()  # of the next step
        self._in_flight: _StepInFlight | None = None
        self._last_step_ended = clock()

    def step(self, max_seconds: float = math.inf) -> Report:
        """Prompts are cut to fit `max_seconds`."""
        started = self._clock()
        plan = self.scheduler.schedule(started, started - self._last_step_ended, max_seconds)
        for sequence_id in plan.preempted_ids:
            self._drop_computed(sequence_id)
        if self._encode_images(plan) and plan.chunks:
            self._launch(plan, started)
        else:
            self._finish_step()
        for beams in self._beams.values():
            beams.make_way(self.scheduler)
        self._last_step_ended = self._clock()
        report = self._report
        report.stats = self.scheduler.stats()
        self._report = Report()
        return report

    def add(self, request: Request) -> None:
        """Its outputs, a refusal included, come from `step`."""
        try:
            state = RequestState(
                request, self._tokenizer, self._clock(), self._adapter_of(request), self.scheduler.cache.block_size
            )
        except Exception as error:
            self._report.outputs.append(Output(request, error=error))
            return
        if state.is_finished:  # it needs no token from the model
            self._report.outputs.append(state.take_output())
            return
        refused = self.scheduler.add(state.sequence, state.arrived)
        self._state_of_sequence[state.sequence.id] = state
        self._state_of_request[request] = state
        if request.beams:
            self._beams[request] = Beams(state)
        if refused:
            message = f"the queue is full: {self.scheduler.limits.max_waiting} requests are waiting (max_waiting)"
            self._fail(self._state_of_sequence[refused.id], Overloaded(message))

    def cancel(self, request: Request) -> None:
        """Its slot and blocks are free at once. Harmless if it has ended."""
        if state := self._state_of_request.get(request):
            self._remove(state)

    def pause(self, request: Request) -> None:
        """Its reader is behind. It gives up its slot and blocks until `resume`, and its output stays the same."""
        state = self._state_of_request.get(request)
        if state and state.sequence in self.scheduler.running:
            self.scheduler.pause(state.sequence)
            self._drop_computed(state.sequence.id)

    def resume(self, request: Request) -> None:
        """Harmless if it is not paused."""
        if state := self._state_of_request.get(request):
            self.scheduler.resume(state.sequence)

    def set_adapter(self, name: str, weights: AdapterWeights | None) -> int:
        """For the requests that are added from now on. None removes it. Returns the bytes that all adapters take.

        Raises StartupError, and changes nothing, if it does not fit the model.
        """
        if weights is None:
            self._adapters.pop(name, None)
        else:
            try:
                self._adapters[name] = LoadedAdapter(self._model.decoder.adapter(weights.updates), weights.digest)
            except (Unsupported, OSError, torch.OutOfMemoryError) as error:
                raise StartupError(f"cannot serve the adapter {name!r}: {brief(error)}") from None
        return sum(each.on_device.nbytes for each in self._adapters.values() if each.on_device is not None)

    def seconds_until_work(self) -> float:
        """Unless a request is added first."""
        if self._report.outputs or self._in_flight:
            return 0
        return self.scheduler.seconds_until_work(self._clock())

    def warm_up(self) -> None:
        """Run a few shapes of step, so that all is compiled and the scheduler has a first idea of their cost."""
        self._run_alone(prompt_length=1, max_tokens=1)
        self.scheduler.cost.reset()  # the first step pays for what is done only once
        self._run_alone(WARM_UP_PROMPT, max_tokens=2)  # two shapes tell a step's fixed cost from a token's
        if self.scheduler.cost.fixed < QUICK_STEP_SECONDS:  # more cost next to nothing
            for length in MORE_WARM_UP_PROMPTS:
                self._run_alone(length, max_tokens=2)
        self.scheduler.totals = Totals()

    def _adapter_of(self, request: Request) -> LoadedAdapter:
        if request.adapter is None:
            return BASE
        if request.adapter not in self._adapters:
            raise UnknownModel(f"the adapter {request.adapter!r} is not served here", "model")
        return self._adapters[request.adapter]

    def _run_alone(self, prompt_length: int, max_tokens: int) -> None:
        salt = bytes([0, prompt_length])  # keeps it from the prefix cache of every other request
        prompt = [0] * max(1, min(prompt_length, self._model.capacity.context - max_tokens))
        self.add(Request(prompt, max_tokens, SamplingParams(top_k=2), salt=salt))
        self.scheduler.waiting.flush_if_due(now=math.inf)
        while self._state_of_request:
            for output in self.step().outputs:
                output.checked()

    def _encode_images(self, plan: Plan) -> bool:
        """False if one fails. So does its request, and the plan is dropped: other chunks may count on its blocks."""
        if self._model.images:
            self._model.images.drop(plan.dropped_images)
        for encoding in plan.encodings:
            state = self._state_of_sequence[encoding.sequence_id]
            try:
                self.scheduler.commit_encoding(encoding, self._executor.encode(encoding, state))
            except Exception as error:
                self.scheduler.images.forget(encoding.key)
                self._fail(state, error)
                return False
        return True

    def _launch(self, plan: Plan, started: float) -> None:
        """Its forward pass starts before the last step is waited for. Only its sampling needs that step's tokens."""
        before = self._in_flight
        try:
            if self._speculator and not before:
                plan = self._speculator.add_drafts(plan, self.scheduler, self._state_of_sequence)
            if self._adapters:
                plan = self._by_adapter(plan)
            forward = self._executor.forward(plan, before.execution if before else None, self._state_of_sequence)
        except Exception as error:
            self._recover(self._after_last_step(plan), error)
            return
        plan = self._after_last_step(plan)
        if not plan.chunks:
            return
        try:
            execution = self._executor.sample(plan, forward, self._state_of_sequence)
        except Exception as error:
            self._recover(plan, error)
            return
        self._record_queue_times(plan, started)
        self._in_flight = _StepInFlight(plan, execution)
        if self._may_run_ahead(plan, has_looked_for_drafts=before is None):
            self.scheduler.run_ahead(plan)
        else:
            self._finish_step()

    def _by_adapter(self, plan: Plan) -> Plan:
        """Rows that lie together share the reading of their adapter. Chunks that share blocks keep their order."""
        states = self._state_of_sequence
        chunks = sorted(plan.chunks, key=lambda chunk: states[chunk.sequence_id].adapter.digest)
        return replace(plan, chunks=tuple(chunks))

    def _after_last_step(self, plan: Plan) -> Plan:
        if self._in_flight is None:
            return plan
        self._finish_step()
        return self.scheduler.amended(plan)

    def _may_run_ahead(self, plan: Plan, has_looked_for_drafts: bool) -> bool:
        """Drafts follow from a sequence's newest token, so a step that is to have any must wait for that."""
        if self._model.feed is None or self._beams or any(chunk.drafts for chunk in plan.chunks):
            return False
        if self._speculator is None:
            return True
        if not has_looked_for_drafts:
            self._speculator.match_suffixes(plan, self.scheduler, self._state_of_sequence)
        return not self._speculator.is_promising

    def _record_queue_times(self, plan: Plan, started: float) -> None:
        for chunk in plan.chunks:
            state = self._state_of_sequence[chunk.sequence_id]
            if not state.sequence.furthest_computed:
                state.queue_seconds = started - state.arrived
                self._report.queue_times.append(state.queue_seconds)

    def _finish_step(self) -> None:
        """Wait for the step in flight, if any, and commit it."""
        in_flight = self._in_flight
        if in_flight is None:
            return
        self._in_flight = None
        self._commit(in_flight.plan, in_flight.execution.result())

    def _commit(self, plan: Plan, result: StepResult) -> None:
        """A request may have been cancelled while the step ran."""
        now = self._clock()
        self._report.sequences = len(plan.chunks)
        self._report.forward_seconds += result.forward_seconds
        new_tokens: dict[int, list[int]] = {}
        errors: dict[int, Exception] = {}
        for chunk in plan.chunks:
            state = self._state_of_sequence.get(chunk.sequence_id)
            if state and chunk.sequence_id in result.prompt_logprobs:
                state.add_prompt_logprobs(chunk.start, result.prompt_logprobs[chunk.sequence_id])
            if state and chunk.sequence_id in result.cross_scores:
                state.add_cross_scores(result.cross_scores[chunk.sequence_id].numpy())
            if state and chunk.samples:
                samples = result.samples[chunk.sequence_id]
                try:
                    if state.request in self._beams:
                        self._beams[state.request].note(state, samples[0])
                    else:
                        new_tokens[chunk.sequence_id] = state.accept(samples, chunk.drafts)
                except Exception as error:
                    errors[chunk.sequence_id] = error
        self.scheduler.commit(plan, new_tokens, result.seconds)
        if self._speculator:
            self._speculator.learn(plan, new_tokens, self._state_of_sequence)

        for sequence_id in new_tokens:
            self._emit(self._state_of_sequence[sequence_id], now)
        for sequence_id, failure in errors.items():
            if failed := self._state_of_sequence.get(sequence_id):  # unless another of its beams has failed
                self._fail(failed, failure)
        for beams in [each for each in self._beams.values() if each.is_ready]:
            self._advance_beams(beams, now)

    def _advance_beams(self, beams: Beams, now: float) -> None:
        assert isinstance(self._model.decoder, EncoderDecoder)
        forks = beams.advance()
        if not forks:
            try:
                self._emit(beams.finish(), now)
            except BentobeltError as error:
                self._fail(beams.states[0], error)
            return
        for parent, child in forks:
            self._state_of_sequence[child.sequence.id] = self._state_of_request[child.request] = child
            if pages := self.scheduler.fork(parent.sequence, child.sequence):
                self._model.decoder.copy_page(*pages)
        for parent in beams.states:
            self.scheduler.remove(parent.sequence)
            self._forget(parent)
        beams.states = [child for _, child in forks]

    def _emit(self, state: RequestState, now: float) -> None:
        if state.last_token_time is None:
            self._report.first_token_times.append(now - state.arrived)
        else:
            self._report.gaps.append(now - state.last_token_time)
        state.last_token_time = now
        if state.is_finished:
            if self._speculator:
                self._speculator.remember(state)
            self._remove(state, is_finished=True)
        self._report.outputs.append(state.take_output())

    def _recover(self, plan: Plan, error: Exception) -> None:
        """Nothing was committed, so there is nothing to undo. The next plans only need to be different."""
        if torch.cuda.is_initialized():
            torch.cuda.current_stream().synchronize()  # raises if the error has broken the device for good
        if not plan.chunks:
            return
        if is_out_of_memory(error) and self.scheduler.shrink(plan):
            logger.warning("A step ran out of memory, so steps are cut to %d tokens", self.scheduler.step_tokens)
        elif len(plan.chunks) > 1 or (self._speculator and not self.scheduler.is_isolating):
            logger.warning("A step failed, so its %d sequences get one each: %s", len(plan.chunks), brief(error))
            self.scheduler.isolate(plan)
        else:
            self._fail(self._state_of_sequence[plan.chunks[0].sequence_id], error)

    def _fail(self, state: RequestState, error: Exception) -> None:
        self._remove(state, keep_cached=False)
        self._report.outputs.append(Output(state.request, error=error))

    def _remove(self, state: RequestState, keep_cached: bool = True, is_finished: bool = False) -> None:
        """Its request, with any other beams."""
        del self._state_of_request[state.request]
        beams = self._beams.pop(state.request, None)
        for each in beams.states if beams else [state]:
            if is_finished:
                self.scheduler.finish(each.sequence)
            else:
                self.scheduler.remove(each.sequence, keep_cached=keep_cached)
            self._forget(each)

    def _forget(self, state: RequestState) -> None:
        del self._state_of_sequence[state.sequence.id]
        self._drop_computed(state.sequence.id)

    def _drop_computed(self, sequence_id: int) -> None:
        """It has lost its blocks."""
        self._model.decoder.forget(sequence_id)
        if self._speculator:
            self._speculator.forget(sequence_id)
