"""Ids that come from a caller, and that kernels will use as addresses.

One outside its table stops the device with an assertion, as in PyTorch: to raise an error, the host would have to wait.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from hotloop.runtime.context import Context

ASSERTING = {"debug": True, "sanitize_overflow": False}  # launch options, without which assertions are left out


@triton.jit
def checked(ids: tl.tensor, limit: int) -> tl.tensor:
    """Other warps run on for a moment after an assertion, so they get a harmless id."""
    inside = (ids >= 0) & (ids < limit)
    tl.device_assert(inside, "hotloop: an id or target is negative, or beyond the last row of its table")
    return tl.where(inside, ids, 0)


@triton.jit
def targets_kernel(given: tl.tensor, out: tl.tensor, count: int, limit: int, ignored: int, BLOCK: tl.constexpr) -> None:
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(given + offsets, offsets < count, 0)
    tl.store(
        out + offsets, tl.where(ids == ignored, -1, checked(tl.where(ids == ignored, 0, ids), limit)), offsets < count
    )


def checked_targets(context: Context, given: Tensor, limit: int, ignored: int) -> Tensor:
    """As the loss takes them: in 32 bits, and -1 for those that are `ignored`."""
    out, block = context.empty(len(given), dtype=torch.int32), 512
    context.launch(
        targets_kernel, (triton.cdiv(len(out), block),), given, out, len(out), limit, ignored, block, **ASSERTING
    )
    return out
