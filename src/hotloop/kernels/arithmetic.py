"""Constants and small formulas that several kernels share."""

import math

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)
LOG2_E = tl.constexpr(math.log2(math.e))


@triton.jit
def exact_dot(a: tl.tensor, b: tl.tensor, total: tl.tensor = None) -> tl.tensor:
    """total + a @ b. Triton would cut float32 to 11 bits; in three bfloat16 parts, all 24 reach the tensor cores."""
    if a.dtype == tl.float32 and not INTERPRETED:
        total = tl.dot(a, b, total, input_precision="bf16x6")
    else:
        total = tl.dot(a, b, total)
    return total


@triton.jit
def vector(pointer: tl.tensor, indices: tl.tensor, COUNT: tl.constexpr, ABSENT: tl.constexpr = 0.0) -> tl.tensor:
    """In float32. A vector that is None counts as all ABSENT."""
    return ABSENT if pointer is None else tl.load(pointer + indices, indices < COUNT, 0.0).to(tl.float32)
