"""GELU and its slope, for epilogues and for passes of their own.

Each formula returns both, since they share the costly part. The compiler drops whichever goes unused.
"""

import math

import triton
import triton.language as tl

from hotloop.kernels.arithmetic import INTERPRETED, LOG2_E

_LINEAR = tl.constexpr(math.sqrt(2 / math.pi))
_CUBIC = tl.constexpr(0.044715 * math.sqrt(2 / math.pi))
_SQRT_HALF = tl.constexpr(math.sqrt(0.5))
_NORMAL_PEAK = tl.constexpr(1 / math.sqrt(2 * math.pi))


@triton.jit
def gelu_tanh(x: tl.tensor, QUICK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """QUICK takes the hardware's tanh: one instruction, and four times as exact as bfloat16."""
    square = x * x
    inner = x * (_LINEAR + _CUBIC * square)
    if QUICK and not INTERPRETED:
        tanh = tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [inner], tl.float32, is_pure=True, pack=1)
        gate = 0.5 + 0.5 * tanh
        y = x * gate
        shut = y - y * gate
    else:  # the smaller of the gate and 1 - gate is computed by itself, since subtracting would lose its digits
        odds = tl.exp2(tl.abs(inner) * (-2 * LOG2_E))
        larger = 1 / (1 + odds)
        gate = tl.where(x < 0, odds * larger, larger)
        y, shut = x * gate, x * odds * larger * larger
    return y, gate + shut * (2 * _LINEAR + 6 * _CUBIC * square)


@triton.jit
def gelu_exact(x: tl.tensor, QUICK: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """QUICK takes the tail's area from the bell's height, which the slope needs anyway, in fewer steps than erf.

    That is formula 7.1.26 of Abramowitz and Stegun, and is within 1e-7 of the area.
    """
    bell = tl.exp2(x * x * (-0.5 * LOG2_E))
    if QUICK:
        t = 1 / (1 + 0.3275911 * _SQRT_HALF * tl.abs(x))
        tail = (
            bell * t * (0.127414796 + t * (-0.142248368 + t * (0.7107068705 + t * (-0.7265760135 + t * 0.5307027145))))
        )
        gate = tl.where(x < 0, tail, 1 - tail)
    else:
        gate = 0.5 + 0.5 * tl.erf(x * _SQRT_HALF)
    return x * gate, gate + x * _NORMAL_PEAK * bell
