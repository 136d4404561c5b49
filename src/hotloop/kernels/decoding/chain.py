"""Dependent launch: a kernel starts early, and waits for the one before it only where it needs its results."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hotloop.runtime.context import Context


@triton.jit
def take_turn(CHAINED: tl.constexpr) -> None:
    """Until here, a kernel may write nothing, and read nothing that the kernel just before it writes."""
    if CHAINED:
        gdc_wait()
        gdc_launch_dependents()  # only now, so that the next kernel can rely on all but this one


def launch_chained(context: Context, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    chained = context.facts.hopper and not triton.knobs.runtime.interpret
    context.launch(kernel, grid, *args, CHAINED=chained, launch_pdl=chained, **options)
