"""Who sees whom. Worked out once from the positions, and shared by every layer."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

PADDING = 128  # tokens; whole tiles, so that no kernel needs a mask for the arrays below or for its own statistics
_SECTION = 4096  # tokens whose keys and values stay in L2 together
HIDDEN = tl.constexpr(-1e30)  # a masked score. Finite, since a row may see nothing in a tile, and inf - inf is NaN


@dataclass(frozen=True)
class Spans:
    """For each token, the range [first, end) that it meets: of keys as a query, and of queries as a key.

    Both bounds only ever rise from one token to the next. Padding tokens are documents of their own.
    """

    of_queries: Tensor  # (2, padded tokens)
    of_keys: Tensor

    @classmethod
    def of(cls, positions: Tensor) -> "Spans":
        index = torch.arange(triton.cdiv(len(positions), PADDING) * PADDING, dtype=torch.int32, device=positions.device)
        first = index - torch.nn.functional.pad(positions, (0, len(index) - len(positions)))
        end = torch.searchsorted(first, index, right=True, out_int32=True)
        return cls(*torch.stack([first, index + 1, index, end]).view(2, 2, -1))


def balanced_order(spans: Tensor, rows: int) -> Tensor:
    """Tiles of `rows` tokens, ordered so that programs which take them by turns all get the same amount of work.

    Within a section they are sorted by their work, rising and falling in alternate sections and falling in the last.
    """
    work = spans[1, rows - 1 :: rows] - spans[0, ::rows]
    sections_to_go = torch.arange(len(work) - 1, -1, -1, device=spans.device) // (_SECTION // rows)
    return (work * (sections_to_go % 2 * 2 - 1) - (sections_to_go << 32)).argsort(stable=True).int()


@triton.jit
def reach(spans: tl.tensor, padded: int, row: int, ROWS: tl.constexpr, STEP: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For the tokens from `row` on: the streamed tiles that any of them meets, and the range that all of them meet."""
    last = row + ROWS - 1
    start, stop = tl.load(spans + row) // STEP, tl.cdiv(tl.load(spans + padded + last), STEP)
    return start, stop, (tl.load(spans + last), tl.load(spans + padded + row))


@triton.jit
def masked(scores: tl.tensor, start: int, offsets: tl.tensor, span: tl.tuple, clear: tl.tuple) -> tl.tensor:
    """Hides the scores of tokens `start + offsets` outside each row's `span`. Most tiles are `clear`, and skip this."""
    if start < clear[0]:
        scores = tl.where(offsets[None, :] >= (span[0] - start)[:, None], scores, HIDDEN)
    if start + scores.shape[1] > clear[1]:
        scores = tl.where(offsets[None, :] < (span[1] - start)[:, None], scores, HIDDEN)
    return scores
