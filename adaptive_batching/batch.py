"""One batch: joining its callers' rows, and cutting its results apart again."""

from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from typing import Any

from adaptive_batching import labels
from adaptive_batching.policy import Row
from adaptive_batching.rows import Ambiguous, Place, Table, gather, possible_counts, read


class Reordered(Exception):
    """The results' labels show that they may not be in the order of the rows, so they cannot be cut by position."""


@dataclass(eq=False)
class QueuedCall:
    rows: Any
    table: Table | None  # None if its rows can be read in two ways: it then runs whole and alone, as one row
    options: Mapping[str, Any]
    origin: Any = None  # for whoever queued it
    key: Any = None  # it shares batches only with calls that have an equal one
    future: Future[Any] = field(default_factory=Future)
    results: dict[int, Place] = field(default_factory=dict)  # by row
    failed_row: int | None = None  # in whose place the function has returned an exception

    @property
    def count(self) -> int:
        return 1 if self.table is None else self.table.count

    def joined_results(self) -> Any:
        places = [self.results[place] for place in range(self.count)]
        first, *others = {id(table): table for table, _ in places}.values()
        if not others:
            return first.value
        if not all(map(first.can_join, others)):
            raise ValueError("they differ in type, width or names from batch to batch")
        joined = gather(places)
        for number, column in enumerate(joined.columns):
            pieces = [table.columns[number] for table in (first, *others)]
            if self._is_numbered and all(
                labels.is_labelled(each) and labels.is_numbered(each.index) for each in pieces
            ):
                column.reset_index(drop=True, inplace=True)  # each piece has carried its batch's numbers along
        return joined.value

    @property
    def _is_numbered(self) -> bool:
        columns = self.table.columns if self.table else []
        return any(labels.is_labelled(column) and labels.is_numbered(column.index) for column in columns)


@dataclass(eq=False)
class Batch:
    """Rows to run. Whoever takes one must `finish` or `fail` it."""

    rows: list[Row]
    size: int  # with the rows that fill it up to a fixed size
    started: float
    _indexes: list[Any] = field(default_factory=list)  # of the frames and series that the function was given

    @property
    def calls(self) -> list[QueuedCall]:
        return list(dict.fromkeys(row.call for row in self.rows))

    @property
    def options(self) -> Mapping[str, Any]:
        first: QueuedCall = self.rows[0].call
        return first.options

    @property
    def is_one_whole_call(self) -> bool:
        """The function then gets just what its caller gave."""
        calls = self.calls
        return len(calls) == 1 and calls[0].count == len(self.rows) == self.size

    @property
    def mixes_labels(self) -> bool:
        """Whether pandas could align one caller's rows with another's."""
        first, *others = self.calls
        if not others or first.table is None:
            return False
        for number, column in enumerate(first.table.columns):
            if labels.is_labelled(column) and not labels.is_numbered(column.index):
                own = [row.call.table.columns[number].index[row.place] for row in self.rows]
                if labels.clash(own, self.size):
                    return True
        return False

    def splits(self, call: QueuedCall) -> bool:
        """Whether some of the call's rows are in other batches."""
        return len([row for row in self.rows if row.call is call]) < call.count

    def inputs(self) -> Any:
        first: QueuedCall = self.rows[0].call
        if first.table is None:
            return first.rows
        joined = gather(Place(row.call.table, row.place) for row in self._filled_rows())
        self._indexes = []
        for column, source in zip(joined.columns, first.table.columns, strict=True):
            if labels.is_labelled(column):
                column.index = labels.batch_index(column, labels.is_numbered(source.index))
                self._indexes.append(column.index)
        return joined.value

    def cut(self, results: Any, annotation: Any, can_retry: bool) -> dict[QueuedCall, dict[int, Place]]:
        """Each call's results, by its rows. They are copies, since models reuse their buffers."""
        table = self._relabelled(read(results, annotation, self.size), can_retry)
        positions: dict[QueuedCall, list[int]] = {}
        for position, row in enumerate(self.rows):
            positions.setdefault(row.call, []).append(position)
        shares = {}
        for call, own in positions.items():
            share = gather(Place(table, position) for position in own)
            shares[call] = {self.rows[position].place: Place(share, place) for place, position in enumerate(own)}
        return shares

    def uncut(self, results: Any, annotation: Any) -> Any:
        """The results of a call that ran whole. They must fit one of the readings of its rows."""
        rows = self.rows[0].call.rows
        counts = possible_counts(rows)
        fitting = counts & possible_counts(results)
        # Where both fit, read them as columns, since that keeps a tuple as it is.
        count = min(fitting - {len(rows)} or fitting or counts)
        try:
            table = read(results, annotation, count)
        except Ambiguous:
            return results
        return gather(Place(table, place) for place in range(table.count)).value if table.count else results

    def _filled_rows(self) -> list[Row]:
        return self.rows + self.rows[-1:] * (self.size - len(self.rows))

    def _relabelled(self, table: Table, can_retry: bool) -> Table:
        columns = []
        for column in table.columns:
            if labels.is_labelled(column):
                if self._is_reordered(column, can_retry):
                    raise Reordered
                column = labels.renumbered(column, [row.place for row in self._filled_rows()])
            columns.append(column)
        return replace(table, columns=columns)

    def _is_reordered(self, column: Any, can_retry: bool) -> bool:
        """With no second run to settle a doubt, only results that would surely reach the wrong caller count."""
        if len(self.calls) > 1:
            is_in_doubt = can_retry and labels.may_be_sorted(column, self._indexes)
            return is_in_doubt or labels.is_reordered(column, self._indexes)
        is_split = len(self.rows) > 1 and not self.is_one_whole_call
        return can_retry and is_split and labels.is_reordered(column, self._indexes)
