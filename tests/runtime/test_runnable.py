import asyncio

import bentoml.legacy
import numpy as np
import pytest

import bentobelt
from bentobelt import Batching, Runnable, Runner, method


def test_impossible_declarations_are_refused():
    with pytest.raises(ValueError, match="concurrency"):
        method(concurrency=0)(lambda self: None)
    with pytest.raises(TypeError, match="cannot stream"):
        method(batch=Batching())(lambda self, rows: (yield))

    def single(self, text: str): ...

    with pytest.raises(TypeError, match=r"text must be list\[str\]"):
        method(batch=Batching())(single)


@pytest.mark.parametrize("name", ["name", "runnable", "_served", "_group"])
def test_a_method_cannot_take_the_name_of_a_runners_own_attribute(name):
    with pytest.raises(TypeError, match="a method cannot have this name"):
        Runner(type("Clash", (Runnable,), {name: method(lambda self: None)}))


def test_every_other_public_name_is_left_for_methods():
    assert [name for name in dir(Runner(Runnable)) if not name.startswith("_")] == ["name", "runnable"]


def test_legacy_methods_work_after_changing_only_the_base_class():
    class Old(Runnable):
        SUPPORTED_RESOURCES = ("cpu",)
        SUPPORTS_CPU_MULTI_THREADING = True

        @bentoml.legacy.Runnable.method(batchable=True, batch_dim=0)
        def add(self, left, right):
            return left + right, left - right

        @bentoml.legacy.Runnable.method(batchable=True, batch_dim=(1, 0))
        async def total(self, columns):
            return columns.sum(0)

    class Older(Old):
        @bentoml.legacy.Runnable.method
        def spell(self, word):
            yield from word

    async def together(call, arguments):
        return await asyncio.gather(*(call(*each) for each in arguments))

    with Runner(Older) as runner:
        sums = asyncio.run(
            together(runner.add.async_run, [(np.array([3, 4]), np.array([1, 1])), (np.array([9]), np.array([2]))])
        )
        assert [[part.tolist() for part in pair] for pair in sums] == [[[4, 5], [2, 3]], [[11], [7]]]
        totals = asyncio.run(together(runner.total.async_run, [(np.ones((3, 2)),), (np.ones((3, 1)),)]))
        assert [each.tolist() for each in totals] == [[3, 3], [3]]
        assert list(runner.spell.stream("hi")) == ["h", "i"]
    assert [set(each.bentoml_runnable_methods__ or ()) for each in (Runnable, Old, Older)] == [
        set(),
        {"add", "total"},
        {"add", "total", "spell"},
    ]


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
