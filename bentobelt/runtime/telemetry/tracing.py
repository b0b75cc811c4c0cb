"""OpenTelemetry spans for a call's wait and its run, and for a batch. Only a request that is being traced gets any."""

import threading
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

from opentelemetry import context, trace

SCOPE = "bentobelt"

tracer: ContextVar[trace.Tracer | None] = ContextVar("tracer", default=None)  # BentoML's provider is not the global one
current: ContextVar["CallTrace | None"] = ContextVar("call_trace", default=None)  # as a method sees it


class CallTrace:
    """Any thread may use it."""

    def __init__(self, name: str) -> None:
        self.tracer = tracer.get() or trace.get_tracer(SCOPE)
        self.parent = context.get_current()
        self._name = name
        self._lock = threading.Lock()
        self._created = time.time_ns()
        self._wait = self.tracer.start_span(f"{name} wait", start_time=self._created)
        self._run: trace.Span | None = None
        self._has_ended = False
        self._tokens: Counter[str] = Counter()

    @classmethod
    def if_traced(cls, name: str) -> "CallTrace | None":
        """BentoML records the span of every request, but exports only those that are sampled."""
        span = trace.get_current_span()
        return cls(name) if span.is_recording() and span.get_span_context().trace_flags.sampled else None

    def begin(self, waited_seconds: float | None = None) -> trace.Span | None:
        """The wait ends now, or ended after that long. Only the first time counts. Returns the run, while it lasts."""
        with self._lock:
            if self._has_ended:
                return None
            if self._run is None:
                now = time.time_ns()
                began = now if waited_seconds is None else min(now, self._created + int(1e9 * waited_seconds))
                self._wait.end(began)
                self._run = self.tracer.start_span(f"{self._name} run", self.parent, start_time=began)
            return self._run

    def count(self, prompt_tokens: int = 0, output_tokens: int = 0) -> None:
        """Under the names of OpenTelemetry's conventions."""
        with self._lock:
            self._tokens.update(
                {"gen_ai.usage.input_tokens": prompt_tokens, "gen_ai.usage.output_tokens": output_tokens}
            )

    def end(self, error: BaseException | None) -> None:
        """Only its type is told, since its text may quote the caller."""
        with self._lock:
            self._has_ended = True
            tokens = +self._tokens
        last = self._run or self._wait
        last.set_attributes(tokens)
        if error:
            last.set_status(trace.StatusCode.ERROR, type(error).__name__)
        last.end()


@contextmanager
def batch_span(name: str, calls: Sequence[CallTrace], rows: int) -> Iterator[None]:
    """It lies in the trace of its first call, and is linked with every call's run in both directions."""
    runs = [run for call in calls if (run := call.begin())]
    if not runs:
        yield
        return
    links = [trace.Link(run.get_span_context()) for run in runs]
    span = calls[0].tracer.start_span(f"{name} batch", calls[0].parent, links=links, attributes={"rows": rows})
    for run in runs:
        run.add_link(span.get_span_context())
    with trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False):
        yield
