"""The ways to compute a matrix product, as data, and which of them suit a given one."""

from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

import torch
import triton
from torch import Tensor

from hotloop.kernels.gemm.call import Call
from hotloop.kernels.gemm.epilogues import ACCUMULATE, BIAS, BLEND, PLAIN, SCALED, Epilogue
from hotloop.kernels.gemm.hopper import Hopper
from hotloop.kernels.gemm.portable import Portable
from hotloop.kernels.sums import add_partials
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.fp8 import INVERSE

# In order of preference: an untuned product takes cuBLAS if it can, and otherwise the first of these.
HOPPER_TILINGS = (
    Hopper(together=True),
    Hopper(together=False),
    Portable(128, 256, depth_bytes=128, stages=3, warps=8),  # for a Triton release on which the Gluon ones fail
)
PORTABLE_TILINGS = (
    Portable(128, 128, depth_bytes=64, stages=4, warps=4),
    Portable(64, 128, depth_bytes=64, stages=4, warps=4),
)
FLOAT32_TILINGS = (Portable(128, 128, depth_bytes=128, stages=2, warps=8),)

# Hopper adds FP8 products with about 14 bits, so a long sum loses its small terms. Longer ones are split, or go to
# cuBLAS, which can move its sums to float32 as it goes.
LONGEST_FP8_SUM = 8192


@dataclass(frozen=True)
class Cublas:
    def __str__(self) -> str:
        return "cublas"

    def run(self, context: Context, call: Call) -> None:
        a, b, out, epilogue = call.a, call.b, call.out, call.epilogue
        assert out is not None
        wider: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
        if call.scales[0] is not None and call.scales[1] is not None:
            product = torch.empty_like(out) if epilogue is ACCUMULATE else out
            torch._scaled_mm(
                a[0], b[0], call.scales[0][INVERSE], call.scales[1][INVERSE],
                bias=call.arguments[0] if epilogue is BIAS else None,
                use_fast_accum=a.shape[2] <= LONGEST_FP8_SUM, out=product[0], **wider,
            )  # fmt: skip
            if epilogue is ACCUMULATE:
                out += product
        elif epilogue is SCALED:
            torch.baddbmm(out, a, b, alpha=call.arguments[0], beta=0, out=out)
        elif epilogue is BLEND and call.extra is not None:
            torch.baddbmm(call.extra, a, b, alpha=call.arguments[0], beta=call.arguments[1], out=out)
        elif len(out) > 1:
            torch.bmm(a, b, out=out, **wider)
        elif epilogue is PLAIN:
            torch.mm(a[0], b[0], out=out[0], **wider)
        else:
            torch.addmm(call.arguments[0] if epilogue is BIAS else out[0], a[0], b[0], out=out[0], **wider)


@dataclass(frozen=True)
class Kernel:
    tiling: Hopper | Portable
    parts: int = 1  # above 1, k is split, to give work to every multiprocessor when the result has few tiles

    def __str__(self) -> str:
        return f"{self.tiling}" + (f", {self.parts} parts" if self.parts > 1 else "")

    def run(self, context: Context, call: Call) -> Tensor | None:
        shape, axis = (call.a.shape[1], call.b.shape[2]), call.epilogue.sum_axis
        if self.parts > 1 and call.out is not None and call.out.is_contiguous():
            partials = context.empty(self.parts, *shape)
            self.tiling.launch(context, replace(call, out=partials, epilogue=PLAIN, extra=None), None)
            add_partials(context, partials[None], [call.out], accumulate=call.epilogue is ACCUMULATE)
            return None
        summed = (self.tiling.own_rows, self.tiling.columns)
        sums = None if axis is None else context.empty(triton.cdiv(shape[axis], summed[axis]), shape[1 - axis])
        self.tiling.launch(context, call, sums)
        return sums


def _parts(tiles: int, k: int, facts: Facts) -> int:
    def cost(parts: int) -> float:  # in units of k; writing and rereading a float32 tile costs about 700
        return float(triton.cdiv(tiles * parts, facts.multiprocessors) * (k / parts + (700 if parts > 1 else 200)))

    return min(range(1, 17), key=cost)


@lru_cache(4096)
def candidates(
    facts: Facts,
    count: int,
    shape: tuple[int, int, int],
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype | None],
    aligned: bool,
    epilogue: Epilogue,
) -> dict[str, Cublas | Kernel]:
    assert count == 1 or (epilogue not in (BIAS, ACCUMULATE) and epilogue.sum_axis is None), "only for one matrix"
    (m, n, k), fp8, out = shape, dtypes[0].itemsize == 1, dtypes[2]
    found: list[Cublas | Kernel] = [Cublas()] if epilogue in (PLAIN, BIAS, ACCUMULATE, SCALED, BLEND) else []
    tilings = HOPPER_TILINGS if facts.hopper and aligned else PORTABLE_TILINGS
    for tiling in FLOAT32_TILINGS if dtypes[0] == torch.float32 else tilings:
        tiles = triton.cdiv(m, tiling.rows) * triton.cdiv(n, tiling.columns)
        parts = _parts(tiles, k, facts) if count == 1 and epilogue in (PLAIN, ACCUMULATE) else 1
        too_long = fp8 and facts.hopper and k > parts * LONGEST_FP8_SUM and bool(found) and isinstance(found[0], Cublas)
        if isinstance(tiling, Portable):
            fits = tiling.shared_memory <= facts.shared_memory
        else:  # whole float32 tiles to add to would leave no room for stages
            fits = epilogue is not ACCUMULATE or out != torch.float32 or parts > 1
        if fits and not too_long:
            found.append(Kernel(tiling, parts))
    return {str(candidate): candidate for candidate in found}
