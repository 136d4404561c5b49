"""Dependent launch: on Hopper, a kernel may start while the one before it is still finishing.

That hides a few microseconds of launch and set-up, some hundreds of times a step. A kernel launched with
`launch_pdl=True` must call `follow` before it touches global memory.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait
from triton.language.target_info import cuda_capability_geq

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def follow() -> None:
    """Waits until the kernel before this one has finished, and lets the next one start its set-up."""
    if not INTERPRETED:  # noqa: SIM102 (the interpreter has no target to ask)
        if cuda_capability_geq(9):
            gdc_wait()
            gdc_launch_dependents()
