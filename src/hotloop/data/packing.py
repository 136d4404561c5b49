"""Packs examples into windows with few slots left over."""

from array import array
from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Indices = NDArray[np.int64]
_TRIES = 16


@dataclass(frozen=True)
class Windows:
    members: Indices  # the examples, window after window
    bounds: Indices

    def __len__(self) -> int:
        return len(self.bounds) - 1

    def __getitem__(self, window: int) -> list[int]:
        members: list[int] = self.members[self.bounds[window] : self.bounds[window + 1]].tolist()
        return members


def permutation(count: int, seed: int) -> Indices:
    """By SplitMix64. NumPy's generators may change between releases, and so change a run."""
    x = (np.arange(1, count + 1, dtype=np.uint64) + np.uint64(seed * 0xD1342543DE82EF95 % 2**64)) * 0x9E3779B97F4A7C15
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9
    x = (x ^ x >> 27) * 0x94D049BB133111EB
    return np.argsort(x ^ x >> 31)


def pack(lengths: Indices, context: int) -> Windows:
    """Each length is 1 to `context`. The result depends on the arguments alone, and takes time linear in the examples.

    A window starts with the longest example left, since long ones are the hardest to place. It takes others at random,
    so that it is not all of one length, and ends with one or two that are chosen to fill it exactly.
    """
    order = permutation(len(lengths), 0)
    drawn: list[int] = lengths[order].tolist()
    left: list[int] = np.bincount(lengths, minlength=context + 1).tolist()  # examples of each length
    sizes = [size for size, count in enumerate(left) if count]
    taken, bounds, turn = array("q"), array("q", [0]), 0

    def choose(room: int) -> int:
        nonlocal turn
        if left[room]:
            return room
        spare = 0
        for _ in range(_TRIES):
            turn = (turn + 1) % len(drawn)
            size = drawn[turn]
            if left[size] and room - size >= sizes[0]:
                if room - size > sizes[-1] or left[room - size] > (2 * size == room):
                    return size
                if room - size >= 2 * sizes[0]:
                    spare = size
        return spare or sizes[bisect_right(sizes, room) - 1]

    while sizes:
        room = context
        while sizes and room >= sizes[0]:
            size = sizes[-1] if room == context else choose(room)
            taken.append(size)
            room -= size
            left[size] -= 1
            if not left[size]:
                del sizes[bisect_right(sizes, size) - 1]
        bounds.append(len(taken))
    members = np.empty(len(lengths), np.int64)  # so far only lengths were placed
    members[np.argsort(taken, kind="stable")] = order[np.argsort(lengths[order], kind="stable")]
    return Windows(members, np.asarray(bounds))
