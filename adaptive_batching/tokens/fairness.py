"""A queue in which callers take turns by the tokens they have used: first keys, then users within a key."""

import bisect
import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from adaptive_batching.tokens.sequence import Caller, Sequence

_ages = itertools.count()


@dataclass(eq=False)
class _Account:
    """The whole queue, a key or a user. It exists while it has sequences, waiting or running."""

    used: int = 0  # tokens
    age: int = field(default_factory=lambda: next(_ages))
    sequences: int = 0
    waiting: int = 0
    floor: int = 0  # what the child served last had used. Nobody joins below it, so idle time earns no credit
    children: dict[str, "_Account"] = field(default_factory=dict)
    turns: list["_Account"] = field(default_factory=list)  # the children that wait, least used first
    line: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)  # of a user, oldest first

    def rank(self) -> tuple[int, int]:
        return self.used, self.age

    def add_turn(self, child: "_Account") -> None:
        bisect.insort(self.turns, child, key=_Account.rank)

    def remove_turn(self, child: "_Account") -> None:
        del self.turns[bisect.bisect_left(self.turns, child.rank(), key=_Account.rank)]


class _Link(NamedTuple):
    parent: _Account
    name: str
    child: _Account


class FairQueue:
    """No operation but `waiting_by_caller` looks at more than a few of the waiting sequences or callers."""

    def __init__(self) -> None:
        self._root = _Account()

    def __len__(self) -> int:
        return self._root.waiting

    def add(self, sequence: Sequence) -> None:
        account = self._root
        account.waiting += 1
        for name in sequence.caller:
            child = account.children.setdefault(name, _Account())
            if not child.waiting:
                child.used = max(child.used, account.floor)
                account.add_turn(child)
            child.sequences += 1
            child.waiting += 1
            account = child
        account.line[sequence] = None

    def front(self, per_caller: int) -> Iterator[Sequence]:
        """The first few of each caller, the caller whose turn it is first."""
        for key in self._root.turns:
            for user in key.turns:
                yield from itertools.islice(user.line, per_caller)

    def take(self, sequence: Sequence, served: bool = True) -> None:
        """It stops waiting. Its caller is remembered until `leave`."""
        self._root.waiting -= 1
        for parent, _, child in self._links(sequence.caller):
            if served:
                parent.floor = max(parent.floor, parent.turns[0].used)
            child.waiting -= 1
            if not child.waiting:
                parent.remove_turn(child)
        del self._user(sequence.caller).line[sequence]

    def leave(self, sequence: Sequence) -> None:
        if sequence in self._user(sequence.caller).line:
            self.take(sequence, served=False)
        for parent, name, child in self._links(sequence.caller):
            child.sequences -= 1
            if not child.sequences:
                del parent.children[name]

    def charge(self, caller: Caller, tokens: int) -> None:
        for parent, _, child in self._links(caller):
            if child.waiting:
                parent.remove_turn(child)
            child.used += tokens
            if child.waiting:
                parent.add_turn(child)
            if not parent.turns:  # with nobody waiting, nobody is owed anything
                parent.floor = max(parent.floor, child.used)

    def waiting_by_caller(self) -> Counter[Caller]:
        keys = self._root.children.items()
        return +Counter(
            {Caller(key, user): own.waiting for key, account in keys for user, own in account.children.items()}
        )

    def newest(self, caller: Caller) -> Sequence:
        return next(reversed(self._user(caller).line))

    def _user(self, caller: Caller) -> _Account:
        return self._root.children[caller.key].children[caller.user]

    def _links(self, caller: Caller) -> list[_Link]:
        """From the whole queue to the caller's key, and from there to its user."""
        key = self._root.children[caller.key]
        return [_Link(self._root, caller.key, key), _Link(key, caller.user, key.children[caller.user])]
