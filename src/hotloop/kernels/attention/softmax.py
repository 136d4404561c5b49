"""The softmax, a tile at a time. Scores get the model's FACTOR and a change to base 2 in one multiplication."""

import triton
import triton.language as tl

from hotloop.kernels.arithmetic import LOG2_E

LOWEST = tl.constexpr(-1e30)  # the maximum before any score is seen. It is finite, since -inf - -inf is NaN


@triton.jit
def in_bits(scores: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    return scores * (FACTOR * LOG2_E)


@triton.jit
def softmax_step(scores: tl.tensor, top: tl.tensor, FACTOR: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Takes in a tile, given each row's maximum so far.

    Returns its weights relative to the new maximum, the factor that brings earlier sums in line, and that maximum.
    """
    new_top = tl.maximum(top, in_bits(tl.max(scores, 1), FACTOR))
    return tl.exp2(in_bits(scores, FACTOR) - new_top[:, None]), tl.exp2(top - new_top), new_top


@triton.jit
def weights_again(scores: tl.tensor, log_sums: tl.tensor, FACTOR: tl.constexpr) -> tl.tensor:
    """The finished weights, from the log2 of each denominator that forward left."""
    return tl.exp2(in_bits(scores, FACTOR) - log_sums)
