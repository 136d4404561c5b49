"""Copying a flat array, and narrowing it on the way: float32 to fp16 or bf16, or 16 bits as they are.

It is bound by memory. It can read pinned host memory too, but the copy engine fills the link a little better.
"""

import triton
import triton.language as tl
from torch import Tensor

from hotloop.runtime.context import Context


@triton.jit
def cast_kernel(source: tl.tensor, target: tl.tensor, size: tl.int64, BLOCK: tl.constexpr) -> None:
    first = tl.program_id(0).to(tl.int64) * BLOCK
    offsets = first + tl.arange(0, BLOCK)
    if first + BLOCK <= size:  # a mask with an odd end would keep values from being packed into 16-byte accesses
        tl.store(target + offsets, tl.load(source + offsets))
    else:
        tl.store(target + offsets, tl.load(source + offsets, offsets < size), offsets < size)


def cast(context: Context, source: Tensor, target: Tensor) -> None:
    """Both are contiguous. They may start anywhere."""
    size, block = source.numel(), 1024
    if size:
        context.launch(cast_kernel, (triton.cdiv(size, block),), source, target, size, block)
