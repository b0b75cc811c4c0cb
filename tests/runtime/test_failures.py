"""Nothing hangs, and no failure looks like success."""

import asyncio
import gc
import threading
import weakref

import bentoml.legacy
import numpy as np
import pytest
import torch

import bentobelt
from bentobelt import Batching, Runnable, Runner, Unavailable, method
from bentobelt.runtime.call import Call
from bentobelt.runtime.device import DeviceThread
from bentobelt.runtime.runnable import Method


class Raiser(Runnable):
    @method
    def plain(self, error):
        raise error

    @method(batch=Batching())
    def batched(self, errors):
        raise errors[0]

    @method
    def streamed(self, error):
        yield 1
        raise error

    @method
    async def in_a_task(self, error):
        async def work():
            raise error

        await asyncio.create_task(work())

    @method(self_scheduled=True)
    async def scheduled(self, error):
        raise error

    @method
    def instance(self):
        self.cycle = self
        return weakref.ref(self)

    @method
    def endless(self):
        while True:
            yield 1


@pytest.mark.parametrize("error", [SystemExit(2), KeyboardInterrupt(), BaseException("as a panic in Rust is")])
def test_whatever_a_method_raises_fails_its_own_call_and_the_replica_goes_on(error):
    with Runner(Raiser) as runner:
        calls = [runner.plain.run, runner.in_a_task.run, runner.scheduled.run]
        calls += [lambda error: runner.batched.run([error]), lambda error: list(runner.streamed.stream(error))]
        for call in calls:
            with pytest.raises(RuntimeError, match=type(error).__name__):
                call(error)
        assert runner.instance.run()
        assert runner._group.whole


def test_an_error_that_is_falsy_is_no_clean_end():
    class Problems(Exception):
        def __len__(self):
            return 0

    with Runner(Raiser) as runner, pytest.raises(Problems):
        list(runner.streamed.stream(Problems()))


def test_a_cancel_keeps_its_error_when_the_work_ends_at_that_moment():
    call = Call(Method(lambda self: None), (), {})

    class WorkEndsOnRelease:
        """Stands in for the lock, and lets the work look at the call whenever that is released."""

        def __enter__(self):
            pass

        def __exit__(self, *_):
            if call.cancelled:
                call._lock = threading.Lock()
                call.end()

    call._lock = WorkEndsOnRelease()
    call.cancel(Unavailable("stuck"))
    with pytest.raises(Unavailable, match="stuck"):
        call.read()


def test_a_device_that_cannot_be_set_stops_the_start(monkeypatch):
    def refuse(device):
        raise RuntimeError("invalid device ordinal")

    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    with pytest.raises(bentobelt.StartupError, match="cuda:7: invalid device ordinal"):
        DeviceThread(torch.device("cuda:7"), 1)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_closed_runner_frees_its_model_even_with_a_stream_left_open(frozen):
    with Runner(Raiser) as runner:
        model = runner.instance.run()
        stream = runner.endless.stream()
        next(stream)
        if frozen:
            gc.freeze()
    gc.unfreeze()
    assert model() is None


def legacy(function, batch_dim):
    class Old(Runnable):
        @bentoml.legacy.Runnable.method(batchable=True, batch_dim=batch_dim)
        def predict(self, rows):
            return function(rows)

    return Runner(Old)


def test_a_legacy_method_answers_an_empty_array_and_names_an_axis_that_is_missing():
    with legacy(lambda rows: rows * 2, 1) as runner:
        assert np.size(runner.predict.run(np.ones((3, 0)))) == 0
        assert runner.predict.run(np.ones((1, 2))).tolist() == [[2, 2]]
        with pytest.raises(bentobelt.InvalidRequest, match="batch_dim is 1"):
            runner.predict.run([1, 2])
    with legacy(lambda rows: rows.sum(0), 1) as runner, pytest.raises(TypeError, match="batch_dim is 1"):
        runner.predict.run(np.ones((3, 2)))


class Reader(Runnable):
    @method(batch=Batching(max_size=2, length=lambda pair: len(pair[1])), rows=("questions", "contexts"))
    def paired(self, questions: list[str], mark: str, contexts: list[str]) -> list[str]:
        return [question + mark + context for question, context in zip(questions, contexts, strict=True)]

    @method(batch=Batching(max_size=2))
    def choose(self, texts: list[str], labels: list[str]) -> list[int]:
        return [len(labels)] * len(texts)


def test_arguments_that_are_named_as_rows_stay_paired_when_a_call_is_split():
    with Runner(Reader) as runner:
        assert runner.paired.run(list("abc"), "-", contexts=["AAA", "B", "CC"]) == ["a-AAA", "b-B", "c-CC"]
        with pytest.raises(bentobelt.InvalidRequest, match=r"Reader.paired: .* different numbers of rows: \[1, 2\]"):
            runner.paired.run(["a", "b"], "-", ["A"])
    with pytest.raises(TypeError, match="'text', which is not one of its arguments"):
        method(batch=Batching(), rows=("text",))(lambda self, texts: texts)
    with pytest.raises(TypeError, match="needs batch"):
        method(rows=("texts",))(lambda self, texts: texts)


def test_any_other_argument_stays_whole_with_one_warning_if_it_looks_paired(caplog):
    with Runner(Reader) as runner:
        assert runner.choose.run(["a", "b"], ["x", "y"]) == [2, 2]
        assert runner.choose.run(["a", "b", "c"], ["x", "y"]) == [2, 2, 2]
        assert not caplog.text
        for _ in range(2):
            assert runner.choose.run(["a", "b", "c"], ["x", "y", "z"]) == [3, 3, 3]
    assert caplog.text.count("Reader.choose split a call's rows, but not 'labels'") == 1
