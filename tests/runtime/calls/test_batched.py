import pytest

import bentobelt
from bentobelt import Batching, Runnable, Runner, method
from tests.runtime.runnables import occupy
from tests.waiting import eventually


class Reader(Runnable):
    @method(batch=Batching(max_size=2, length=lambda pair: len(pair[1])), rows=("questions", "contexts"))
    def paired(self, questions: list[str], mark: str, contexts: list[str]) -> list[str]:
        return [question + mark + context for question, context in zip(questions, contexts, strict=True)]

    @method(batch=Batching(max_size=2))
    def choose(self, texts: list[str], labels: list[str]) -> list[int]:
        return [len(labels)] * len(texts)


def test_waiting_calls_are_batched_by_their_options_and_a_bad_row_fails_alone(runner, log, callers):
    release, _ = occupy(runner, callers)
    arguments = [([1],), ([2], 2), ([0],), ([4], 8)]
    results = []
    for each in arguments:
        results.append(callers.submit(runner.scale.run, *each))
        eventually(lambda: sum(row["waiting"].get("batch", 0) for row in runner._group.status()) == len(results))
    release.set()
    assert type(results.pop(2).exception()) is ZeroDivisionError
    assert [each.result() for each in results] == [[2], [1], [2]]
    assert log[0] == [1, 2, 0]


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
