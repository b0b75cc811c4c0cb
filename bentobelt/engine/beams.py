"""A request that is decoded by beam search. Each of its beams is a sequence, which is forked after every token."""

from adaptive_batching.tokens.scheduler import Scheduler
from bentobelt.decoding.beams import BeamSearch
from bentobelt.decoding.logprobs import Logprob
from bentobelt.engine.request_state import NO_LOGITS, RequestState, Sample
from bentobelt.errors import BentobeltError
from bentobelt.kernels.interface import NO_TOKEN


class Beams:
    """They usually get their candidates in one step. If not, those that have theirs wait for the others."""

    def __init__(self, first: RequestState) -> None:
        request = first.request
        assert request.beams
        self.states = [first]
        self._width = request.beams.width
        self._search = BeamSearch(request.beams, request.end_tokens, request.max_tokens)
        self._tops: dict[RequestState, list[tuple[int, float]]] = {}

    @property
    def is_ready(self) -> bool:
        return len(self._tops) == len(self.states)

    def note(self, state: RequestState, sample: Sample) -> None:
        if sample.token == NO_TOKEN or sample.logprob is None:
            raise BentobeltError(NO_LOGITS)
        self._tops[state] = sample.logprob.top

    def make_way(self, scheduler: Scheduler) -> None:
        """If a beam has been preempted, those that wait for it must not hold the cache that it needs."""
        if any(state.sequence not in scheduler.running for state in self.states if state not in self._tops):
            for state in self._tops:
                if state.sequence in scheduler.running:
                    scheduler.pause(state.sequence)

    def advance(self) -> list[tuple[RequestState, RequestState]]:
        """Returns the next beams, each after its parent, or none if the search is over."""
        self._search.advance([self._tops.pop(state) for state in self.states])
        beams = self._search.beams
        spare_slots = self._width - len(beams)
        forks = []
        for index, beam in enumerate(beams):
            parent = self.states[beam.parent]
            forks.append((parent, parent.fork(beam.steps[-1].token, slots=1 + spare_slots * (index == 0))))
        return forks

    def finish(self) -> RequestState:
        """One of the states, with the best beam as its output."""
        state = self.states[0]
        if self._search.best is None:
            raise BentobeltError(NO_LOGITS)
        count = state.request.top_logprobs
        for step in self._search.best.steps:
            logprob = None if count is None else Logprob(step.token, step.logprob, step.top[:count])
            if not state.is_finished:  # by a stop string
                state.accept([Sample(step.token, logprob)])
        return state
