"""A stable sort of a batch's ids in two short kernels. PyTorch's radix sort takes longer than the gradient it serves.

Each id is joined with its index, which makes all keys different. Runs of keys are sorted by themselves, and a key's
final place is the count of smaller ones in all runs, found by bisection.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.runtime.context import Context

_RUN = tl.constexpr(1024)
_RUN_BITS = tl.constexpr(_RUN.value.bit_length())
_MOST_RUNS = 64  # the work grows with their square

Sorted = tuple[Tensor, Tensor]  # the ids in order, and the index that each had


@triton.jit
def bisect(values: tl.tensor, count: int, wanted: tl.tensor, bits: int) -> tl.tensor:
    """How many of `count` sorted values, fewer than 2 ** bits, are below `wanted`."""
    below = tl.zeros(wanted.shape, tl.int32)
    for bit in range(bits - 1, -1, -1):
        further = below + (1 << bit)
        below = tl.where(
            (further <= count) & (tl.load(values + further - 1, further <= count) < wanted), further, below
        )
    return below


@triton.jit
def sort_runs_kernel(ids: tl.tensor, keys: tl.tensor, count: int) -> None:
    index = tl.program_id(0) * _RUN + tl.arange(0, _RUN)
    given = tl.load(ids + index, index < count, 2**31 - 1).to(tl.int64)  # padding sorts last
    tl.store(keys + index, tl.sort(given << 32 | index))


@triton.jit
def merge_runs_kernel(
    keys: tl.tensor, ids: tl.tensor, order: tl.tensor, count: int, runs: int, RUNS: tl.constexpr, KEYS: tl.constexpr
) -> None:
    own = tl.load(keys + tl.program_id(0) * KEYS + tl.arange(0, KEYS))
    run = tl.arange(0, RUNS)[None, :]  # with keys on the first axis, a warp's threads search near each other
    below = bisect(keys + run * _RUN, tl.where(run < runs, _RUN, 0), own[:, None].broadcast_to(KEYS, RUNS), _RUN_BITS)
    place = tl.sum(below, 1)
    tl.store(ids + place, own >> 32, place < count)
    tl.store(order + place, own & 0xFFFFFFFF, place < count)


def sort_ids(context: Context, ids: Tensor) -> Sorted:
    count, runs, step = len(ids), triton.cdiv(len(ids), _RUN.value), 32
    if runs > _MOST_RUNS:
        return ids.int().sort(stable=True)
    keys = context.empty(runs * _RUN.value, dtype=torch.int64)
    ordered, order = (context.empty(count, dtype=torch.int32) for _ in range(2))
    context.launch(sort_runs_kernel, (runs,), ids, keys, count, num_warps=16)
    context.launch(
        merge_runs_kernel, (len(keys) // step,), keys, ordered, order, count, runs, triton.next_power_of_2(runs), step
    )
    return ordered, order
