"""A queue in which callers take turns by the tokens they have used: first keys, then users within a key."""

import bisect
import itertools
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from adaptive_batching.tokens.sequence import Caller, Sequence

_ages = itertools.count()


@dataclass(eq=False)
class _Share:
    """The whole queue, a key or a user. It exists while it has sequences, waiting or running."""

    used: int = 0
    age: int = field(default_factory=lambda: next(_ages))
    sequences: int = 0
    waiting: int = 0
    level: int = 0  # what the member served last had used. Nobody joins below it, so idle time earns no credit
    members: dict[str, "_Share"] = field(default_factory=dict)
    turns: list["_Share"] = field(default_factory=list)  # the members that wait, least used first
    line: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)

    def rank(self) -> tuple[int, int]:
        return self.used, self.age

    def unlist(self, member: "_Share") -> None:
        del self.turns[bisect.bisect_left(self.turns, member.rank(), key=_Share.rank)]

    def enlist(self, member: "_Share") -> None:
        bisect.insort(self.turns, member, key=_Share.rank)


class FairQueue:
    """No operation but `heaviest` looks at more than a few of the waiting sequences or callers."""

    def __init__(self) -> None:
        self._root = _Share()

    def __len__(self) -> int:
        return self._root.waiting

    def __contains__(self, sequence: Sequence) -> bool:
        key = self._root.members.get(sequence.caller[0])
        user = key.members.get(sequence.caller[1]) if key else None
        return user is not None and sequence in user.line

    def add(self, sequence: Sequence) -> None:
        share = self._root
        share.waiting += 1
        for name in sequence.caller:
            member = share.members.setdefault(name, _Share())
            if not member.waiting:
                member.used = max(member.used, share.level)
                share.enlist(member)
            member.sequences += 1
            member.waiting += 1
            share = member
        share.line[sequence] = None

    def front(self, each: int) -> Iterator[Sequence]:
        """The first few of each caller, the caller whose turn it is first."""
        for key in self._root.turns:
            for user in key.turns:
                yield from itertools.islice(user.line, each)

    def take(self, sequence: Sequence, served: bool = True) -> None:
        """It stops waiting. Its caller is remembered until `leave`."""
        self._root.waiting -= 1
        for share, member in self._path(sequence.caller):
            if served:
                share.level = max(share.level, share.turns[0].used)
            member.waiting -= 1
            if not member.waiting:
                share.unlist(member)
        del member.line[sequence]

    def leave(self, sequence: Sequence) -> None:
        if sequence in self:
            self.take(sequence, served=False)
        for (share, member), name in zip(self._path(sequence.caller), sequence.caller, strict=True):
            member.sequences -= 1
            if not member.sequences:
                del share.members[name]

    def charge(self, caller: Caller, tokens: int) -> None:
        for share, member in self._path(caller):
            if member.waiting:
                share.unlist(member)
            member.used += tokens
            if member.waiting:
                share.enlist(member)
            if not share.turns:  # with nobody waiting, nobody is owed anything
                share.level = max(share.level, member.used)

    def heaviest(self, newcomer: Sequence) -> Sequence:
        """The newest sequence of whoever has the most waiting. A tie goes against the newcomer."""
        share = self._root
        for name in newcomer.caller:
            own = share.members.get(name)
            share = max(share.turns, key=lambda member: (member.waiting, member is own))
        return next(reversed(share.line))

    def _path(self, caller: Caller) -> list[tuple[_Share, _Share]]:
        key = self._root.members[caller[0]]
        return [(self._root, key), (key, key.members[caller[1]])]
