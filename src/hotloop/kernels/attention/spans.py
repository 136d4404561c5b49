"""Who sees whom. Worked out once from the positions, and shared by every layer."""

from functools import partial
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.runtime.context import Context

BLOCK = tl.constexpr(64)  # tokens that are owned together
HIDDEN = tl.constexpr(-1e30)  # a masked score. Finite, since a row may see nothing in a tile, and inf - inf is NaN
_SECTION = tl.constexpr(4096)  # tokens whose keys and values stay in L2 together
_PADDING = 256  # to whole jobs, so that no kernel needs a mask for these arrays or for its own statistics

Reach: TypeAlias = tl.tuple  # a `Spans`, inside a kernel


class Spans(NamedTuple):
    """For each token, the range that it meets: of keys as a query, or of queries as a key.

    Both ends only ever rise from one token to the next. Padding tokens are documents of their own.
    """

    ends: Tensor  # (2, padded): the first token that is met, and one past the last
    blocks: Tensor  # (padded // BLOCK, 4): the range that any token of a block meets, and the range that all do
    order: Tensor  # jobs of several blocks, so ordered that programs which take them by turns get equal work
    padded: int


@triton.jit
def _record(
    spans: Reach, tokens: tl.tensor, first: tl.tensor, end: tl.tensor, JOB: tl.constexpr, BACKWARDS: tl.constexpr
) -> None:
    inside = tokens < spans.padded
    tl.store(spans.ends + tokens, first, inside)
    tl.store(spans.ends + spans.padded + tokens, end, inside)
    row = spans.blocks + tokens // BLOCK * 4
    opens, closes = inside & (tokens % BLOCK == 0), inside & (tokens % BLOCK == BLOCK - 1)
    tl.store(row, first, opens)
    tl.store(row + 1, end, closes)
    tl.store(row + 2, first, closes)
    tl.store(row + 3, end, opens)

    # Sort the section's jobs by work, by counting. Sections rise and fall alternately, and the last one falls.
    JOBS: tl.constexpr = _SECTION // JOB
    jobs = tl.program_id(0) * JOBS + tl.arange(0, JOBS)
    work = tl.max(end.reshape(JOBS, JOB), 1) - tl.min(first.reshape(JOBS, JOB), 1)
    sections_to_go = tl.program_id(0) if BACKWARDS else tl.num_programs(0) - 1 - tl.program_id(0)
    work = tl.where(sections_to_go % 2 == 0, -work, work)
    ahead = (work[None, :] < work[:, None]) | ((work[None, :] == work[:, None]) & (jobs[None, :] < jobs[:, None]))
    exists = jobs * JOB < spans.padded
    earlier = (
        tl.maximum(spans.padded // JOB - (tl.program_id(0) + 1) * JOBS, 0) if BACKWARDS else tl.program_id(0) * JOBS
    )
    tl.store(spans.order + earlier + tl.sum((ahead & exists[None, :]).to(tl.int32), 1), jobs, exists)


@triton.jit
def _document_start(positions: tl.tensor, tokens: tl.tensor, count: int) -> tl.tensor:
    return tokens - tl.load(positions + tokens, tokens < count, 0)


@triton.jit
def spans_kernel(
    positions: tl.tensor, count: int, bits: int, forward: Reach, dq: Reach, dkv: Reach, JOBS: tl.constexpr
) -> None:
    tokens = tl.program_id(0) * _SECTION + tl.arange(0, _SECTION)
    start = _document_start(positions, tokens, count)
    last = tokens  # of the same document, by binary search
    for bit in range(bits - 1, -1, -1):
        further = last + (1 << bit)
        last = tl.where(_document_start(positions, further, count) == start, further, last)
    # Each kernel starts where the one before it ended, on what is still in L2.
    _record(forward, tokens, start, tokens + 1, JOBS[0], True)
    _record(dq, tokens, start, tokens + 1, JOBS[1], True)
    _record(dkv, tokens, tokens, last + 1, JOBS[2], False)


@triton.jit
def block_reach(spans: Reach, row: int, BLOCKS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The streamed tiles [start, stop) that these blocks meet, and the tokens that all of the first block meets."""
    entry = spans.blocks + row // BLOCK * 4
    start, stop = tl.load(entry) // BLOCK, tl.cdiv(tl.load(entry + 4 * BLOCKS - 3), BLOCK)
    return start, stop, (tl.load(entry + 2), tl.load(entry + 3))


@triton.jit
def masked(scores: tl.tensor, start: int, offsets: tl.tensor, span: tl.tuple, clear: tl.tuple) -> tl.tensor:
    """Hides the scores of tokens `start + offsets` outside each row's `span`. Most tiles are `clear`, and skip this."""
    if start < clear[0]:
        scores = tl.where(offsets[None, :] >= (span[0] - start)[:, None], scores, HIDDEN)
    if start + scores.shape[1] > clear[1]:
        scores = tl.where(offsets[None, :] < (span[1] - start)[:, None], scores, HIDDEN)
    return scores


def find_spans(context: Context, positions: Tensor, blocks_a_job: tuple[int, int, int]) -> tuple[Spans, ...]:
    """The spans of the three kernels: forward, dQ, and dK with dV."""
    count, jobs = len(positions), tuple(BLOCK.value * blocks for blocks in blocks_a_job)
    padded = triton.cdiv(count, _PADDING) * _PADDING
    empty = partial(context.empty, dtype=torch.int32)
    spans = tuple(
        Spans(empty(2, padded), empty(padded // BLOCK.value, 4), empty(padded // job), padded) for job in jobs
    )
    grid = (triton.cdiv(padded, _SECTION.value),)
    context.launch(spans_kernel, grid, positions, count, count.bit_length(), *spans, jobs, num_warps=32)
    return spans
