"""Who sees whom. Worked out once from the positions, and shared by every layer.

Every kernel starts on the diagonal and walks away from it, a tile a step: queries towards the start of their document,
and keys towards its end. Only the first step and the last few need a mask.
"""

from functools import partial
from typing import NamedTuple, TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.runtime.context import Context
from hotloop.runtime.shapes import padded_tokens

BLOCK = tl.constexpr(64)  # tokens that are owned together
EARLIER, LATER = tl.constexpr(-1), tl.constexpr(1)  # the ways in which queries and keys walk
HIDDEN = tl.constexpr(float("-inf"))  # a masked score
_SECTION = tl.constexpr(4096)  # tokens whose keys and values stay in L2 together

Reach: TypeAlias = tl.tuple  # a `Spans`, inside a kernel


class Spans(NamedTuple):
    """How far tokens walk in one of the two ways. Padding tokens are documents of their own."""

    reach: Tensor  # (padded,): how many tokens each one meets, beside itself
    steps: Tensor  # (padded // BLOCK, 2): a block's steps, and how many of them stay within all its tokens' documents
    order: Tensor  # jobs of several blocks, so ordered that programs which take them by turns get equal work
    padded: int


@triton.jit
def _record(
    spans: Reach, tokens: tl.tensor, reach: tl.tensor, WAY: tl.constexpr, JOB: tl.constexpr, BACKWARDS: tl.constexpr
) -> None:
    inside = tokens < spans.padded
    tl.store(spans.reach + tokens, reach, inside)
    # The token at the front of a block's walk gets furthest, and the one at its rear is the first to stop.
    FRONT: tl.constexpr = BLOCK - 1 if WAY == LATER else 0
    row = spans.steps + tokens // BLOCK * 2
    tl.store(row, 1 + tl.cdiv(reach, BLOCK), inside & (tokens % BLOCK == FRONT))
    tl.store(row + 1, (reach + 1) // BLOCK, inside & (tokens % BLOCK == BLOCK - 1 - FRONT))

    # Sort the section's jobs by work, by counting. Sections rise and fall alternately, and the last one falls.
    JOBS: tl.constexpr = _SECTION // JOB
    jobs = tl.program_id(0) * JOBS + tl.arange(0, JOBS)
    work = tl.max(reach.reshape(JOBS, JOB), 1)
    sections_to_go = tl.program_id(0) if BACKWARDS else tl.num_programs(0) - 1 - tl.program_id(0)
    work = tl.where(sections_to_go % 2 == 0, -work, work)
    ahead = (work[None, :] < work[:, None]) | ((work[None, :] == work[:, None]) & (jobs[None, :] < jobs[:, None]))
    exists = jobs * JOB < spans.padded
    earlier = (
        tl.maximum(spans.padded // JOB - (tl.program_id(0) + 1) * JOBS, 0) if BACKWARDS else tl.program_id(0) * JOBS
    )
    tl.store(spans.order + earlier + tl.sum((ahead & exists[None, :]).to(tl.int32), 1), jobs, exists)


@triton.jit
def _document_start(positions: tl.tensor, tokens: tl.tensor, count: int, length: int) -> tl.tensor:
    if positions is None:
        position = tl.where(tokens < count, tokens % length, 0)
    else:
        position = tl.load(positions + tokens, tokens < count, 0)
    return tokens - position


@triton.jit
def spans_kernel(
    positions: tl.tensor,  # or None, if all documents have one `length`
    length: int,
    count: int,
    bits: int,
    forward: Reach,
    dq: Reach,
    dkv: Reach,
    JOBS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0) * _SECTION + tl.arange(0, _SECTION)
    start = _document_start(positions, tokens, count, length)
    last = tokens  # of the same document, by binary search
    for bit in range(bits - 1, -1, -1):
        further = last + (1 << bit)
        last = tl.where(_document_start(positions, further, count, length) == start, further, last)
    # Each kernel starts where the one before it ended, on what is still in L2.
    _record(forward, tokens, tokens - start, EARLIER, JOBS[0], True)
    _record(dq, tokens, tokens - start, EARLIER, JOBS[1], True)
    _record(dkv, tokens, last - tokens, LATER, JOBS[2], False)


@triton.jit
def block_steps(spans: Reach, block: int) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(spans.steps + 2 * block), tl.load(spans.steps + 2 * block + 1)


# In both masks, `rows` and `columns` count from 0 within the tile.
@triton.jit
def causal(scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, WAY: tl.constexpr) -> tl.tensor:
    """For the tile on the diagonal: hides what lies the other way."""
    return tl.where(WAY * columns[None, :] >= WAY * rows[:, None], scores, HIDDEN)


@triton.jit
def within_documents(
    scores: tl.tensor, rows: tl.tensor, columns: tl.tensor, WAY: tl.constexpr, step: int, clear: int, reach: tl.tensor
) -> tl.tensor:
    """Hides what lies beyond each row's `reach`, which points at the block's. The first `clear` steps skip this."""
    if step >= clear:
        furthest = tl.load(reach + rows) - step * BLOCK + WAY * rows
        scores = tl.where(WAY * columns[None, :] <= furthest[:, None], scores, HIDDEN)
    return scores


@triton.jit
def walk(spans: Reach, block: int, WAY: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tuple]:
    """The first token of the tile where a block starts, its steps, and what `masked` needs."""
    steps, clear = block_steps(spans, block)
    return block * BLOCK, steps, (clear, spans.reach + block * BLOCK)


@triton.jit
def masked(scores: tl.tensor, step: int, span: tl.tuple, WAY: tl.constexpr) -> tl.tensor:
    offsets = tl.arange(0, BLOCK)
    if step == 0:
        scores = causal(scores, offsets, offsets, WAY)
    return within_documents(scores, offsets, offsets, WAY, step, span[0], span[1])


def find_spans(
    context: Context, positions: Tensor | None, count: int, length: int, blocks_a_job: tuple[int, int, int]
) -> tuple[Spans, ...]:
    """The spans of the three kernels: forward, dQ, and dK with dV. No document has more than `length` tokens."""
    jobs, padded = tuple(BLOCK.value * blocks for blocks in blocks_a_job), padded_tokens(count)
    empty = partial(context.empty, dtype=torch.int32)
    spans = tuple(Spans(empty(padded), empty(padded // BLOCK.value, 2), empty(padded // job), padded) for job in jobs)
    grid = (triton.cdiv(padded, _SECTION.value),)
    context.launch(spans_kernel, grid, positions, length, count, length.bit_length(), *spans, jobs, num_warps=32)
    return spans
