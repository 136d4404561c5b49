"""Dependent launch: a kernel starts early, and waits for those before it only where it needs their results."""

from typing import Any

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from hotloop.runtime.context import Context


@triton.jit
def begin(CHAINED: tl.constexpr) -> None:
    """Lets the next kernel start. So as many are under way as the multiprocessors have room for."""
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def take_turn(CHAINED: tl.constexpr) -> None:
    """Until here, a kernel may write nothing, and read nothing that any kernel of the chain writes.

    A chain is one step. The next starts with the embedding, which is not chained, and so finds the cache complete.
    """
    if CHAINED:
        gdc_wait()


def launch_chained(context: Context, kernel: Any, grid: tuple[int, ...], *args: Any, **options: Any) -> None:
    chained = context.facts.hopper and not triton.knobs.runtime.interpret
    # Unless it is told how many registers it may take, the assembler saves some by making loads wait for each other.
    options["maxnreg"] = min(65536 // (32 * options["num_warps"]), 255)
    context.launch(kernel, grid, *args, CHAINED=chained, launch_pdl=chained, **options)
