"""Pairs the rows that compete for a partner: the nearest first, while both are free."""

import heapq
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Context, Decimal
from itertools import groupby
from operator import itemgetter

MOST_CANDIDATE_PAIRS = 500_000
EXACT = Context(prec=400)
LAST = Decimal("Infinity")

Values = Sequence[Decimal | None]
# Ranks of a row of A and its partner in B. A row that had candidates but got none stands alone.
Pair = tuple[int | None, int | None]


class TooManyCandidatesError(Exception):
    pass


@dataclass(slots=True, eq=False)
class Twins:
    """Rows of one side that are the same in key, time and compared fields. They differ in rank, their ids' order."""

    is_b: bool
    time: int
    values: Values
    ranks: list[int]
    taken: int = 0

    @property
    def free(self) -> bool:
        return self.taken < len(self.ranks)

    def first_free(self) -> int:
        return self.ranks[self.taken]

    def take(self) -> int:
        self.taken += 1
        return self.ranks[self.taken - 1]


class Pairing:
    """Is given one key's rows after another's, each in order of time, and holds only those that still compete."""

    def __init__(self, shift_from: int, shift_to: int) -> None:
        self.pairs: list[Pair] = []
        self._from, self._to, self._reach = shift_from, shift_to, max(abs(shift_from), abs(shift_to))
        self._key: object = None
        self._recent: tuple[deque[Twins], deque[Twins]] = (deque(), deque())
        self._candidates: list[tuple[Twins, Twins]] = []
        self._last_candidate_time = 0

    def add(self, key: object, twins: Twins) -> None:
        if key != self._key:
            self._key, self._recent = key, (deque(), deque())
            self.finish()
        elif twins.time - self._last_candidate_time > self._reach:
            self.finish()
        for recent in self._recent:
            while recent and twins.time - recent[0].time > self._reach:
                recent.popleft()
        for other in self._recent[not twins.is_b]:
            a, b = (other, twins) if twins.is_b else (twins, other)
            if self._from <= a.time - b.time <= self._to:
                self._candidates.append((a, b))
                self._last_candidate_time = twins.time
            elif (a.time - b.time > self._to) == twins.is_b:
                break  # The later ones are further out of range.
        if len(self._candidates) > MOST_CANDIDATE_PAIRS:
            raise TooManyCandidatesError
        self._recent[twins.is_b].append(twins)

    def finish(self) -> None:
        candidates = self._candidates
        if not candidates:
            return
        self._candidates = []
        if len(candidates) == 1:
            a, b = candidates[0]
            while a.free and b.free:
                self.pairs.append((a.take(), b.take()))
        else:
            measured = sorted(((*_distance(a, b), a, b) for a, b in candidates), key=itemgetter(0, 1))
            for _, tied in groupby(measured, key=itemgetter(0, 1)):
                self._pair_by_id([(a, b) for *_, a, b in tied if a.free and b.free])
        for twins in {twins for pair in candidates for twins in pair if twins.free}:
            self.pairs += [(None, rank) if twins.is_b else (rank, None) for rank in twins.ranks[twins.taken :]]

    def _pair_by_id(self, tied: list[tuple[Twins, Twins]]) -> None:
        """In the order of A's ids, each takes the free B with the lowest id."""
        choices = defaultdict(list)
        for a, b in tied:
            choices[a].append(b)
        waiting = sorted((a.first_free(), a) for a in choices)
        while waiting:
            _, a = heapq.heappop(waiting)
            if free := [b for b in choices[a] if b.free]:
                self.pairs.append((a.take(), min(free, key=Twins.first_free).take()))
                if a.free:
                    heapq.heappush(waiting, (a.first_free(), a))


def _distance(a: Twins, b: Twins) -> tuple[Decimal, int]:
    apart = abs(a.time - b.time)
    total = Decimal(apart).scaleb(-6)
    for one, other in zip(a.values, b.values, strict=True):
        if one is not None and other is not None and one.is_finite() and other.is_finite():
            total = EXACT.add(total, EXACT.subtract(one, other).copy_abs())
        elif str(one) != str(other):
            return LAST, apart
    return total, apart
