"""One query a text against its cache of keys and values. Bound by latency for a few texts, and by memory for many.

Each group of threads that holds a key keeps a softmax of its own, so warps meet only once, at the end. A single text
has too few heads to keep the GPU busy, so several programs take turns at a head's positions, and the product that
reads the result adds up their parts.
"""

import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from hotloop.kernels.attention.softmax import LOWEST, in_bits
from hotloop.kernels.decoding.chain import begin, launch_chained, take_turn
from hotloop.kernels.decoding.columns import widened
from hotloop.kernels.gluon import along
from hotloop.runtime.context import Context

PARTS = 4


@gluon.jit
def _cached(
    keys: gl.tensor, values: gl.tensor, seen: gl.tensor, real: gl.tensor, position: int, SIZE: gl.constexpr
) -> gl.tuple:
    inside = (seen < position) & real
    k = gl.load(keys + seen * SIZE, inside, 0.0, eviction_policy="evict_first")
    return k, gl.load(values + seen * SIZE, inside, 0.0, eviction_policy="evict_first")


@gluon.jit
def _merged(tops: gl.tensor, totals: gl.tensor, mixed: gl.tensor, AXIS: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Several running softmaxes as one."""
    top = gl.max(tops, AXIS, keep_dims=True)
    shrink = gl.exp2(tops - top)
    return top, gl.sum(totals * shrink, AXIS, keep_dims=True), gl.sum(mixed * shrink, AXIS, keep_dims=True)


@gluon.jit
def attend_cached_kernel(
    qkv: gl.tensor,  # (rows, 3, HEADS, SIZE)
    cache: gl.tensor,  # (slots, 2, HEADS, CONTEXT, SIZE)
    slots: gl.tensor,
    positions: gl.tensor,
    out: gl.tensor,  # (parts, rows, HEADS, SIZE)
    log_sums: gl.tensor,  # out: (parts, rows, HEADS, SIZE / 8), if there are several parts
    HEADS: gl.constexpr,
    CONTEXT: gl.constexpr,
    SIZE: gl.constexpr,
    FACTOR: gl.constexpr,
    COLUMNS: gl.constexpr,  # SIZE, rounded up to a power of two
    EACH: gl.constexpr,  # positions of a tile that one group holds
    CHAINED: gl.constexpr,
) -> None:
    begin(CHAINED)
    WARPS: gl.constexpr = gl.num_warps()
    GROUPS: gl.constexpr = 256 // COLUMNS  # in a warp
    TILE: gl.constexpr = gl.BlockedLayout([1, 1, 1, 8], [1, 1, GROUPS, COLUMNS // 8], [1, WARPS, 1, 1], [3, 2, 1, 0])
    job, part, columns = gl.program_id(0), gl.program_id(1), along(3, COLUMNS, TILE, 4)
    row, head, real = job // HEADS, job % HEADS, columns < SIZE
    group = along(1, WARPS, TILE, 4) * GROUPS + along(2, GROUPS, TILE, 4)
    seen = (along(0, EACH, TILE, 4) * gl.num_programs(1) + part) * (WARPS * GROUPS) + group
    stride, position = EACH * WARPS * GROUPS * gl.num_programs(1), gl.load(positions + row)
    keys = cache + (gl.load(slots + row).to(gl.int64) * 2 * HEADS + head) * (CONTEXT * SIZE) + columns
    values = keys + HEADS * CONTEXT * SIZE
    this, following = (
        _cached(keys, values, seen, real, position, SIZE),
        _cached(keys, values, seen + stride, real, position, SIZE),
    )
    take_turn(CHAINED)

    own = qkv + (row * 3 * HEADS + head) * SIZE + columns
    q, own_k, own_v = (
        gl.load(own, real, 0.0),
        gl.load(own + HEADS * SIZE, real, 0.0),
        gl.load(own + 2 * HEADS * SIZE, real, 0.0),
    )
    gl.store(keys + position * SIZE, own_k, real & (part == 0))
    gl.store(values + position * SIZE, own_v, real & (part == 0))
    q, starts = in_bits(widened(q), FACTOR), (group == 0) & (part == 0)  # one softmax starts with the new token
    tops = gl.where(starts, gl.sum(q * widened(own_k), 3, keep_dims=True), LOWEST)
    totals, mixed = starts.to(gl.float32), gl.where(starts, widened(own_v), 0.0)
    for first in range(0, position, stride):
        scores = gl.where(first + seen < position, gl.sum(q * widened(this[0]), 3, keep_dims=True), float("-inf"))
        new_tops = gl.maximum(tops, gl.max(scores, 0, keep_dims=True))
        weights, shrink = gl.exp2(scores - new_tops), gl.exp2(tops - new_tops)
        tops, totals = new_tops, totals * shrink + gl.sum(weights, 0, keep_dims=True)
        mixed = mixed * shrink + gl.sum(weights * widened(this[1]), 0, keep_dims=True)
        this, following = following, _cached(keys, values, first + 2 * stride + seen, real, position, SIZE)

    # First within each warp. Then a thread gets one column from all warps, along with all their statistics.
    tops, totals, mixed = _merged(tops, totals, mixed, 2)
    BY_COLUMN: gl.constexpr = gl.BlockedLayout([1, WARPS, 1, 1], [1, 1, 1, 32], [1, 1, 1, WARPS], [1, 3, 2, 0])
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [3, 2, 1, 0])
    shared_tops = gl.allocate_shared_memory(gl.float32, tops.shape, PLAIN, tops)
    shared_totals = gl.allocate_shared_memory(gl.float32, totals.shape, PLAIN, totals)
    shared_mixed = gl.allocate_shared_memory(gl.float32, mixed.shape, PLAIN, mixed)
    top, total, result = _merged(
        shared_tops.load(BY_COLUMN), shared_totals.load(BY_COLUMN), shared_mixed.load(BY_COLUMN), 1
    )

    total, places = gl.maximum(total, 1.0), along(3, COLUMNS, BY_COLUMN, 4)  # it is less only in an empty part
    offsets = (part * gl.num_programs(0) + job) * SIZE + places
    gl.store(out + offsets, result / total, places < SIZE)
    if log_sums is not None:
        gl.store(log_sums + offsets // 8, top + gl.log2(total), (places < SIZE) & (places % 8 == 0))


def attend_cached(
    context: Context, qkv: Tensor, cache: Tensor, slots: Tensor, positions: Tensor, factor: float, parts: int
) -> tuple[Tensor, Tensor | None]:
    """The mixed values, (parts * rows, width). With several parts, also their weights, as `one_row` takes them."""
    (heads, length, size), jobs = cache.shape[2:], len(qkv) * cache.shape[2]
    multiprocessors = context.facts.multiprocessors  # registers that this kernel holds keep the next from starting
    each, warps = 2 if parts > 1 and 2 * jobs * parts > multiprocessors else 4, 4 if jobs > multiprocessors else 8
    out = context.empty(parts * len(qkv), heads * size, dtype=qkv.dtype)
    log_sums = context.empty(len(out), heads * size // 8) if parts > 1 else None
    launch_chained(
        context, attend_cached_kernel, (jobs, parts), qkv, cache, slots, positions, out, log_sums,
        heads, length, size, factor, triton.next_power_of_2(size), each, num_warps=warps,
    )  # fmt: skip
    return out, log_sums
