"""One query a text against its cache of keys and values. Bound by reading that cache.

With few texts there are too few heads to fill the GPU, so several programs share a head's positions. Whichever of them
ends last adds up their parts, always in the same order.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.kernels.attention.softmax import in_bits
from hotloop.kernels.decoding.chain import launch_chained, take_turn
from hotloop.runtime.context import Context

_NOTHING = tl.constexpr(-1e30)  # as a score; finite, since a lane may see no position at all


@triton.jit
def _cached(keys: tl.tensor, values: tl.tensor, seen: tl.tensor, position: int, SIZE: tl.constexpr) -> tl.tuple:
    offsets = seen[:, None] * SIZE
    inside = (seen[:, None] < position) & (tl.arange(0, keys.shape[1])[None, :] < SIZE)
    return tl.load(keys + offsets, inside, 0.0), tl.load(values + offsets, inside, 0.0)


@triton.jit
def _merged(tops: tl.tensor, totals: tl.tensor, mixed: tl.tensor) -> tuple[tl.tensor, ...]:
    """Several running softmaxes, one a row, as one."""
    top = tl.max(tops)
    shrink = tl.exp2(tops - top)
    return top, tl.sum(totals * shrink), tl.sum(mixed * shrink[:, None], 0)


@triton.jit
def attend_cached_kernel(
    qkv: tl.tensor,  # (rows, 3, HEADS, SIZE)
    cache: tl.tensor,  # (slots, 2, HEADS, CONTEXT, SIZE)
    slots: tl.tensor,
    positions: tl.tensor,
    parts: tl.tensor,  # scratch: (rows, HEADS, SHARERS, 2 * COLUMNS)
    ended: tl.tensor,  # (rows, HEADS): zeros, and left so
    out: tl.tensor,  # (rows, HEADS, SIZE)
    HEADS: tl.constexpr,
    CONTEXT: tl.constexpr,
    SIZE: tl.constexpr,
    COLUMNS: tl.constexpr,
    LANES: tl.constexpr,
    SHARERS: tl.constexpr,
    FACTOR: tl.constexpr,
    CHAINED: tl.constexpr,
) -> None:
    job, sharer, columns = tl.program_id(0), tl.program_id(1), tl.arange(0, COLUMNS)
    row, head, real = job // HEADS, job % HEADS, columns[None, :] < SIZE
    position = tl.load(positions + row)
    keys = cache + (tl.load(slots + row).to(tl.int64) * 2 * HEADS + head) * (CONTEXT * SIZE) + columns[None, :]
    values = keys + HEADS * CONTEXT * SIZE
    k, v = _cached(keys, values, sharer * LANES + tl.arange(0, LANES), position, SIZE)
    take_turn(CHAINED)

    needed = tl.where(position < 3 * LANES, 1, tl.minimum(position // LANES + 1, SHARERS))  # sharing has its price
    if sharer >= needed:
        return
    own = qkv + (row * 3 * HEADS + head) * SIZE + columns[None, :]
    q = tl.load(own, real, 0.0).to(tl.float32)
    own_k, own_v = tl.load(own + HEADS * SIZE, real, 0.0), tl.load(own + 2 * HEADS * SIZE, real, 0.0)
    tl.store(keys + position * SIZE, own_k, real & (sharer == 0))
    tl.store(values + position * SIZE, own_v, real & (sharer == 0))

    # Each lane keeps a softmax of its own, so that warps need not wait for each other inside the loop.
    tops, totals = tl.full((LANES,), _NOTHING, tl.float32), tl.zeros((LANES,), tl.float32)
    mixed = tl.zeros((LANES, COLUMNS), tl.float32)
    for first in range(sharer * LANES, position + 1, needed * LANES):
        seen = first + tl.arange(0, LANES)
        is_own = seen[:, None] == position
        these_k, these_v = tl.where(is_own, own_k, k).to(tl.float32), tl.where(is_own, own_v, v).to(tl.float32)
        k, v = _cached(keys, values, seen + needed * LANES, position, SIZE)
        scores = tl.where(seen <= position, in_bits(tl.sum(q * these_k, 1), FACTOR), float("-inf"))
        new_tops = tl.maximum(tops, scores)
        weights, shrink = tl.exp2(scores - new_tops), tl.exp2(tops - new_tops)
        tops, totals = new_tops, totals * shrink + weights
        mixed = mixed * shrink[:, None] + weights[:, None] * these_v
    top, total, result = _merged(tops, totals, mixed)

    if needed > 1:
        part = parts + (job * SHARERS + sharer) * 2 * COLUMNS
        tl.store(part + columns, result)
        tl.store(part + COLUMNS, top)
        tl.store(part + COLUMNS + 1, total)
        tl.debug_barrier()  # one thread announces what all have written
        if tl.atomic_add(ended + job, 1, sem="acq_rel") == needed - 1:
            tl.store(ended + job, 0)
            sharers = tl.arange(0, SHARERS)
            each, there = parts + (job * SHARERS + sharers) * 2 * COLUMNS, sharers < needed
            top, total, result = _merged(
                tl.load(each + COLUMNS, there, _NOTHING, volatile=True),
                tl.load(each + COLUMNS + 1, there, 0.0, volatile=True),
                tl.load(each[:, None] + columns[None, :], there[:, None], 0.0, volatile=True),
            )
            tl.store(out + job * SIZE + columns, result / total, columns < SIZE)
    else:
        tl.store(out + job * SIZE + columns, result / total, columns < SIZE)


def sharing(context: Context, jobs: int) -> tuple[int, int, int]:
    """Programs that share a head, the elements of a tile, and warps."""
    if jobs >= 2 * context.facts.multiprocessors:
        return 1, 2048, 4
    return 8 if 2 * jobs <= context.facts.multiprocessors else 1, 8192, 8


def attend_cached(
    context: Context, qkv: Tensor, cache: Tensor, slots: Tensor, positions: Tensor, factor: float, ended: Tensor
) -> Tensor:
    """`ended` holds zeros, one for each multiprocessor."""
    (heads, length, size), jobs = cache.shape[2:], len(qkv) * cache.shape[2]
    columns, (sharers, tile, warps) = triton.next_power_of_2(size), sharing(context, jobs)
    parts, out = context.empty(jobs, sharers, 2 * columns), context.empty(len(qkv), heads * size, dtype=qkv.dtype)
    launch_chained(
        context, attend_cached_kernel, (jobs, sharers), qkv, cache, slots, positions, parts, ended, out,
        heads, length, size, columns, tile // columns, sharers, factor, num_warps=warps,
    )  # fmt: skip
    return out
