"""The entry to matrix products: names the problem, looks it up in the plan, and runs the chosen candidate."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
import triton
from torch import Tensor

from hotloop.kernels.gemm.epilogues import ADD, BIAS, PLAIN, Epilogue
from hotloop.kernels.gemm.hopper import Hopper
from hotloop.kernels.gemm.portable import Portable
from hotloop.kernels.sums import add_partials
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.tuner import Trial

# In order of preference: an untuned problem takes the first that applies.
HOPPER_TILINGS: list[Hopper | Portable] = [
    Hopper(128, 128, 64, stages=5, piece=64, sharers=1, slots=2),
    Hopper(128, 256, 64, stages=4, piece=64, sharers=2, slots=2),
    Hopper(128, 256, 64, stages=3, piece=64, sharers=2, slots=4),
    Hopper(128, 256, 64, stages=4, piece=32, sharers=2, slots=2),
    Portable(128, 256, 64, stages=3, piece=128, warps=8),
    Portable(128, 128, 64, stages=3, piece=64, warps=4),
]
PORTABLE_TILINGS: list[Hopper | Portable] = [
    Portable(128, 128, 32, stages=4, piece=64, warps=4),
    Portable(128, 256, 32, stages=4, piece=64, warps=8),
    Portable(64, 128, 32, stages=4, piece=64, warps=4),
]


@dataclass(frozen=True)
class Candidate:
    tiling: Hopper | Portable | None  # None is cuBLAS
    parts: int = 1  # above 1, k is split, to give work to every multiprocessor when the result has few tiles

    def __str__(self) -> str:
        return f"{self.tiling or 'cublas'}" + (f" in {self.parts} parts" if self.parts > 1 else "")

    def run(
        self,
        context: Context,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        epilogue: Epilogue,
        extra: Tensor | None,
        arguments: tuple[Any, ...],
    ) -> Tensor | None:
        if self.tiling is None:
            wider: dict[str, Any] = {} if out.dtype == a.dtype else {"out_dtype": out.dtype}
            if epilogue is PLAIN:
                torch.mm(a, b, out=out, **wider)
            else:
                torch.addmm(arguments[0] if epilogue is BIAS else out, a, b, out=out, **wider)
            return None
        if self.parts > 1:
            partials = context.empty(self.parts, *out.shape)
            self.tiling.launch(context, a, b, partials, None, None, PLAIN, ())
            add_partials(context, partials[None], [out], accumulate=epilogue is ADD)
            return None
        sums, axis = None, epilogue.sum_axis
        if axis is not None:
            sums = context.empty(triton.cdiv(out.shape[axis], self.tiling.summed[axis]), out.shape[1 - axis])
        self.tiling.launch(context, a, b, out[None], extra, sums, epilogue, arguments)
        return sums


@dataclass(frozen=True)
class Blank:
    """Stands for a tensor argument of an epilogue."""

    length: int
    dtype: torch.dtype


@dataclass(frozen=True)
class Product:
    """Everything about a matrix product that the best kernel for it depends on."""

    m: int
    n: int
    k: int
    transposed: tuple[bool, bool]
    dtypes: tuple[torch.dtype, torch.dtype]  # of the operands, of the result
    epilogue: Epilogue
    arguments: tuple[Any, ...]

    @property
    def name(self) -> str:
        layout = "".join("nt"[flag] for flag in self.transposed)
        types = ">".join(str(dtype).removeprefix("torch.") for dtype in self.dtypes)
        return f"{self.m}x{self.n}x{self.k} {layout} {types} {self.epilogue.name}"

    def candidates(self, facts: Facts) -> list[str]:
        return list(_candidates(self, facts))

    def trial(self, context: Context) -> Trial:
        generator = torch.Generator(context.device).manual_seed(0)

        def noise(*shape: int, dtype: torch.dtype, deviation: float = 1.0) -> Tensor:
            if not dtype.is_floating_point:
                return context.empty(*shape, dtype=dtype).random_(self.n, generator=generator)
            return context.empty(*shape, dtype=dtype).normal_(std=deviation, generator=generator)

        def operand(rows: int, columns: int, transposed: bool) -> Tensor:
            shape = (columns, rows) if transposed else (rows, columns)
            stored = noise(*shape, dtype=self.dtypes[0], deviation=self.k**-0.25)
            return stored.T if transposed else stored

        epilogue = self.epilogue
        a, b = operand(self.m, self.k, self.transposed[0]), operand(self.k, self.n, self.transposed[1])
        out = context.empty(self.m, self.n, dtype=self.dtypes[1])
        given = noise(self.m, self.n, dtype=out.dtype) if epilogue.extra else None
        extra = out if epilogue is ADD else given
        arguments = tuple(noise(x.length, dtype=x.dtype) if isinstance(x, Blank) else x for x in self.arguments)

        def run(candidate: str) -> Tensor | None:
            return _candidates(self, context.facts)[candidate].run(context, a, b, out, epilogue, extra, arguments)

        @cache
        def expected() -> tuple[Tensor, tuple[Tensor, ...]]:
            rows = torch.arange(
                self.m - 1, -1, -61 if self.m > 1024 else -1, device=context.device
            )  # some of every tile
            product = a[rows].float() @ b.float()
            return rows, epilogue.twin(product, None if given is None else given[rows].float(), rows, *arguments)

        def is_right(candidate: str) -> bool:
            rows, wanted = expected()
            out.fill_(torch.nan)
            if given is not None and epilogue is ADD:
                out.copy_(given)
            if given is not None and epilogue.extra == "written":
                given.fill_(torch.nan)
            sums = run(candidate)
            pairs = [(got[rows], want) for got, want in zip((out, given), wanted, strict=False) if got is not None]
            if sums is not None:
                pairs.append((sums.sum(0), out.sum(epilogue.sum_axis, dtype=torch.float32)))
            # Twice the worst rounding to 16 bits, on a value of that size or of the typical size.
            return all(
                ((got - want).abs() <= 2**-7 * (want.abs() + 2 * want.abs().mean())).all() for got, want in pairs
            )

        return Trial(run, is_right)


@cache
def _candidates(product: Product, facts: Facts) -> dict[str, Candidate]:
    epilogue, out_bytes = product.epilogue, product.dtypes[1].itemsize
    found = []
    for tiling in HOPPER_TILINGS if facts.hopper else PORTABLE_TILINGS:
        parts = _parts(product, tiling, facts)
        inner = PLAIN if parts > 1 else epilogue
        fits = tiling.shared_memory(facts, inner, out_bytes) <= facts.shared_memory
        if isinstance(tiling, Hopper):
            fits &= tiling.piece * out_bytes == 128
            fits &= inner.extra != "read" or tiling.slots * tiling.piece == tiling.columns
        if fits:
            found.append(Candidate(tiling, parts))
    if epilogue in (PLAIN, BIAS, ADD):
        found.insert(0, Candidate(None))
    return {str(candidate): candidate for candidate in found}


def _parts(product: Product, tiling: Hopper | Portable, facts: Facts) -> int:
    """Into how many parts to split k. Only weight gradients are split: they alone are small, deep and float32."""
    if product.dtypes[1] != torch.float32:
        return 1
    tiles = triton.cdiv(product.m, tiling.rows) * triton.cdiv(product.n, tiling.columns)

    def cost(parts: int) -> float:  # in units of k; writing and rereading a float32 tile costs about 700
        waves = triton.cdiv(tiles * parts, facts.multiprocessors)
        return float(waves * (product.k / parts + (700 if parts > 1 else 200)))

    return min(range(1, 17), key=cost)


def matmul(
    context: Context,
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue = PLAIN,
    *arguments: Any,
    extra: Tensor | None = None,
) -> Tensor | None:
    """out = epilogue(a @ b). Returns the epilogue's partial sums, (count, size), if it has any.

    `a` and `b` may be transposed views. ADD adds to `out` itself.
    """
    blanks = tuple(Blank(len(x), x.dtype) if isinstance(x, Tensor) else x for x in arguments)
    transposed = (a.stride(1) != 1, b.stride(1) != 1)
    product = Product(len(a), b.shape[1], len(b), transposed, (a.dtype, out.dtype), epilogue, blanks)
    candidates = _candidates(product, context.facts)
    if product.name not in context.plan:
        context.untuned.add(product)
    candidate = candidates[context.plan.get(product.name) or next(iter(candidates))]
    return candidate.run(context, a, b, out, epilogue, out if epilogue is ADD else extra, arguments)
