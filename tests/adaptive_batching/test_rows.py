"""The rule of batching: every caller gets just what it gets alone."""

import asyncio
import dataclasses
import random
from collections import OrderedDict
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pytest
import torch
from transformers.modeling_outputs import BaseModelOutput

from adaptive_batching import Batcher, Batching
from adaptive_batching.calls import BatchQueue, WrongResult
from tests.adaptive_batching.bench import Bench


class Pair(NamedTuple):
    left: Any
    right: Any


@dataclasses.dataclass(frozen=True)
class Record:
    left: Any
    right: Any
    absent: Any = None


INDEXES = {
    "numbered": lambda numbers: None,
    "small integers": lambda numbers: [number * 7 % 5 for number in numbers],
    "from the end": lambda numbers: range(len(numbers) - 1, -1, -1),
    "words that repeat": lambda numbers: ["a"] * len(numbers),
    "unique": lambda numbers: pd.Index([f"id{number}" for number in numbers], name="id"),
}
CONTAINERS = {
    "list": lambda numbers, index: list(numbers),
    "array": lambda numbers, index: np.array(numbers),
    "matrix": lambda numbers, index: np.array([[number, -number] for number in numbers], np.float32),
    "masked": lambda numbers, index: np.ma.array(numbers, mask=[number % 2 for number in numbers]),
    "tensor": lambda numbers, index: torch.tensor(numbers),
    "series": lambda numbers, index: pd.Series(numbers, index, name="x"),
    "frame": lambda numbers, index: pd.DataFrame({"x": numbers, "word": [f"w{each}" for each in numbers]}, index),
}
STRUCTURES = {
    "bare": lambda left, right: left,
    "tuple": lambda left, right: (left, right),
    "three": lambda left, right: (left, right, left),
    "named tuple": Pair,
    "dict": lambda left, right: {"left": left, "right": right},
    "ordered": lambda left, right: OrderedDict(left=left, right=right),
    "dataclass": Record,
    "nested": lambda left, right: {"left": Pair(left, None), "right": (right, left)},
}


def first_column(value):
    while isinstance(value, dict | tuple | Record):
        value = value["left"] if isinstance(value, dict) else value.left if isinstance(value, Record) else value[0]
    return value


def numbers_in(column):
    values = np.asarray(column["x"] if isinstance(column, pd.DataFrame) else column)
    return [int(each) for each in (values[:, 0] if values.ndim == 2 else values)]


def assert_same(got, wanted):
    assert type(got) is type(wanted)
    if isinstance(wanted, pd.DataFrame):
        pd.testing.assert_frame_equal(got, wanted)
    elif isinstance(wanted, pd.Series):
        pd.testing.assert_series_equal(got, wanted)
    elif isinstance(wanted, np.ndarray | torch.Tensor):
        assert (got.dtype, got.tolist()) == (wanted.dtype, wanted.tolist())
    elif isinstance(wanted, dict):
        assert_same(tuple(got.items()), tuple(wanted.items()))
    elif isinstance(wanted, Record):
        assert_same(vars(got), vars(wanted))
    elif isinstance(wanted, tuple):
        for one, other in zip(got, wanted, strict=True):
            assert_same(one, other)
    else:
        assert got == wanted


def together(function, calls, **batching):
    bench = Bench(function, **batching)
    futures = [bench.submit(rows) for rows in calls]
    bench.drain()
    return [future.result(0) for future in futures], bench


@pytest.mark.parametrize("seed", range(250))
def test_every_caller_gets_just_what_it_gets_alone(seed):
    chance = random.Random(seed)
    left, right = chance.choices(list(CONTAINERS.values()), k=2)
    structure = chance.choice(list(STRUCTURES.values()))
    keeps_labels = chance.random() < 0.5

    def function(rows):
        column = first_column(rows)
        numbers = numbers_in(column)
        index = column.index if keeps_labels and hasattr(column, "iloc") else None
        return structure(left([3 * each for each in numbers], index), right([each + 1 for each in numbers], index))

    kinds = [
        (chance.choice(list(STRUCTURES)), chance.choice(list(CONTAINERS.values())), chance.choice(list(INDEXES)))
        for _ in range(2)
    ]
    calls = []
    for caller in range(chance.randint(1, 7)):
        numbers = [100 * caller + row for row in range(chance.choice([1, 1, 2, 2, 3, 9]))]
        shape, container, index = chance.choice(kinds)
        calls.append(STRUCTURES[shape](*(container(numbers, INDEXES[index](numbers)) for _ in range(2))))
    most = chance.randint(1, 6)
    batching = chance.choice([{}, {"sizes": (most, most + 2)}, {"length": lambda row: len(repr(row)) % 4}])

    results, _ = together(function, calls, max_size=max(batching.get("sizes", [most])), **batching)
    for result, rows in zip(results, calls, strict=True):
        assert_same(result, function(rows))


def frames(*indexes):
    return [pd.DataFrame({"x": [10 * caller + 1, 10 * caller + 2]}, index) for caller, index in enumerate(indexes)]


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: rows.assign(y=pd.Series(rows["x"].to_numpy() * 2.0)),
        lambda rows: rows.join(rows.add_prefix("again_")),
        lambda rows: rows.groupby(level=0, sort=False)["x"].transform("sum"),
        lambda rows: rows.sort_values("x", ascending=False),
        lambda rows: rows.set_index("x"),
        lambda rows: pd.Series(1, index=rows["x"].to_numpy() // 10 * 2 + rows["x"].to_numpy() % 10 - 1),
        lambda rows: rows.groupby(-rows["x"])["x"].sum(),
    ],
)
@pytest.mark.parametrize(
    "indexes", [[None] * 4, [["a", "b"]] * 3, [[1, 2], [3, 0]], [[70, 71], [90, 91]], [None, [2, 3], ["a", "b"]]]
)
def test_pandas_aligns_no_callers_row_with_anothers(function, indexes):
    results, _ = together(function, frames(*indexes))
    for result, rows in zip(results, frames(*indexes), strict=True):
        assert_same(result, function(rows))


@pytest.mark.parametrize("indexes", [[None] * 2, [[70, 71], [90, 91]], [["a", "b"], ["c", "d"]]])
def test_frames_whose_labels_cannot_be_confused_share_a_batch(indexes):
    _, bench = together(lambda rows: rows["x"], frames(*indexes))
    assert [len(batch) for batch in bench.batches] == [4]


def wide(middle):
    """pandas prints the dtypes of these alike."""
    return pd.DataFrame({f"c{column}": [middle if column == 50 else 1] for column in range(100)})


@pytest.mark.parametrize(
    "unlike",
    [
        (wide(1), wide(0.5)),
        (pd.DataFrame({1: [1]}), pd.DataFrame({"1": [1]})),
        (pd.Series(["a"], dtype="category"), pd.Series(["b"], dtype="category")),
        tuple(pd.Series(pd.Categorical(["a"], order)) for order in (["a", "b"], ["b", "a"])),
        (pd.Series([1], name="a"), pd.Series([1], name="b")),
        ({1: [1]}, {True: [1]}),
        ({"a": [1]}, {"a": [1], "b": None}),
    ],
)
def test_unlike_containers_never_share_a_batch(unlike):
    results, bench = together(lambda rows: rows, unlike)
    assert len(bench.batches) == 2
    for result, rows in zip(results, unlike, strict=True):
        assert_same(result, rows)


@pytest.mark.parametrize("sizes", [[1, 1], [2], [1], [5, 1], [1, 1, 1]])
@pytest.mark.parametrize("width", [1, 2, 3])
def test_a_tuple_with_a_result_for_each_row_is_still_a_list_of_them(sizes, width):
    calls = [[10 * caller + row for row in range(size)] for caller, size in enumerate(sizes)]
    results, bench = together(lambda rows: tuple([row] * width for row in rows), calls, max_size=3)
    assert results == [[[row] * width for row in rows] for rows in calls]
    assert max(map(len, bench.batches)) <= 3


def test_an_annotation_tells_how_to_read_a_tuple_so_that_nothing_runs_twice():
    def columns(rows: tuple[list, list]) -> tuple[list, list]:
        seen.append(rows)
        return rows[1], rows[0]

    def per_row(rows: list[list]) -> list[list]:
        seen.append(rows)
        return tuple(row[::-1] for row in rows)

    async def call_twice(batcher, first, second):
        return await asyncio.gather(batcher.async_run(first), batcher.async_run(second))

    seen, batching = [], Batching(max_size=2, flush_after_ms=60_000)
    with Batcher(columns, batching) as batcher:
        assert asyncio.run(call_twice(batcher, ([1], [2]), ([3], [4]))) == [([2], [1]), ([4], [3])]
    with Batcher(per_row, batching) as batcher:
        assert asyncio.run(call_twice(batcher, ([1, 2],), ([3, 4],))) == [[[2, 1]], [[4, 3]]]
    assert seen == [([1, 3], [2, 4]), [[1, 2], [3, 4]]]


def test_rows_that_can_be_read_in_two_ways_run_whole_and_alone_with_one_warning(caplog):
    calls = [([1, 2, 3], [4, 5, 6]), ([7, 8, 9], [1, 1, 1])]
    assert together(lambda rows: [sum(row) for row in rows], calls)[0] == [[6, 15], [24, 3]]
    assert caplog.text.count("Model.embed was given a tuple") == 1
    assert together(lambda rows: list(map(sum, zip(*rows, strict=True))), calls)[0] == [[5, 7, 9], [8, 9, 10]]


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: (list(rows), 0.25),
        lambda rows: {"labels": list(rows), "seconds": 0.25},
        lambda rows: Pair(1, 2),
        lambda rows: (pd.Categorical(rows), pd.array(rows)),
        lambda rows: (map(str, rows), range(len(rows))),
        lambda rows: ({"labels": list(rows), "model": "a", "size": 1}, 0.25),
        lambda rows: {"labels": list(rows), "scores": [0] * 7},
        lambda rows: set(rows),
        lambda rows: iter(rows),
        lambda rows: np.float32(1),
        lambda rows: torch.ones(len(rows), 2).to_sparse(),
    ],
)
def test_an_unknown_shape_is_an_error_that_names_the_method(function):
    bench = Bench(function)
    futures = [bench.submit([1]), bench.submit([2])]
    bench.drain()
    for future in futures:
        with pytest.raises(WrongResult, match=r"Model\.embed"):
            future.result(0)


def test_a_tuple_that_no_allowed_size_can_tell_asks_for_an_annotation():
    with pytest.raises(WrongResult, match=r"Model\.embed .* annotate"):
        together(lambda rows: (rows, rows), [[1], [2]], sizes=(2,))


def test_pieces_of_a_call_that_differ_in_their_columns_are_an_error():
    with pytest.raises(WrongResult, match="cannot be joined"):
        together(pd.get_dummies, [pd.Series(["a", "b", "c"])], max_size=2)


def test_a_models_output_class_is_cut_as_a_dict_and_as_attributes():
    calls = [torch.ones(1, 3), torch.zeros(2, 3)]
    results, _ = together(lambda rows: BaseModelOutput(last_hidden_state=rows), calls)
    for result, rows in zip(results, calls, strict=True):
        assert result.last_hidden_state.equal(rows)
        assert result["last_hidden_state"].equal(rows)


def test_a_length_function_sees_rows_and_its_mistakes_reach_the_caller():
    seen = []
    together(lambda rows: rows, frames(None), length=lambda row: seen.append(row["x"]) or 1)
    assert seen == [1, 2]
    for length in (lambda row: None, lambda row: float("nan"), lambda row: "long"):
        with pytest.raises(WrongResult, match=r"length function of Model\.embed"):
            BatchQueue("Model.embed", Batching(length=length), 1).submit([1], {})


def test_a_split_call_keeps_labels_from_its_data_and_is_numbered_through_if_it_had_none():
    rows = pd.DataFrame({"id": [7, 8, 0, 1]})
    for function in (
        lambda rows: pd.Series(1, index=rows["id"].to_numpy()),
        lambda rows: pd.Series(1, index=rows.index.to_numpy()),
    ):
        assert_same(together(function, [rows], max_size=2)[0][0], function(rows))


def test_with_one_size_allowed_a_tuple_of_any_length_holds_rows():
    def function(rows) -> tuple[list, ...]:
        return tuple([row, -row] for row in rows)

    with Batcher(function, Batching(sizes=(2,))) as batcher:
        assert batcher.run([1, 2, 3]) == [[1, -1], [2, -2], [3, -3]]
