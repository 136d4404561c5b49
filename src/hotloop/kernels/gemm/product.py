"""A matrix product as a problem for the tuner: its name, its candidates, and how to try one on scratch buffers."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch import Tensor

from hotloop.kernels.gemm.call import Call
from hotloop.kernels.gemm.candidates import Cublas, Kernel, candidates
from hotloop.kernels.gemm.epilogues import ACCUMULATE, Epilogue
from hotloop.runtime.context import Context
from hotloop.runtime.device import Facts
from hotloop.runtime.fp8 import FORWARD, PEAK, fixed_scale
from hotloop.runtime.tuner import Sized, Trial

_FACTOR = 4  # of the FP8 scratch matrices


@dataclass(frozen=True)
class Blank:
    """Stands for a tensor among an epilogue's arguments."""

    shape: tuple[int, ...]
    dtype: torch.dtype


def _stand_in(argument: Any) -> Any:
    if isinstance(argument, Tensor):
        return Blank(argument.shape, argument.dtype)
    return 0.75 if isinstance(argument, float) else argument


@dataclass(frozen=True)
class Product(Sized):
    """Everything about a call that the best candidate for it depends on."""

    shape: tuple[int, int, int]  # m, n, k
    transposed: tuple[bool, bool]
    dtypes: tuple[torch.dtype, torch.dtype, torch.dtype | None]  # of a, b and the result, if that is stored
    epilogue: Epilogue
    arguments: tuple[Any, ...] = ()
    count: int = 1
    aligned: tuple[bool, bool, bool] = (True, True, True)

    @classmethod
    def of(cls, call: Call) -> "Product":
        count, m, k = call.a.shape
        dtypes = (call.a.dtype, call.b.dtype, None if call.out is None else call.out.dtype)
        blanks = tuple(map(_stand_in, call.arguments))
        return cls((m, call.b.shape[2], k), call.transposed, dtypes, call.epilogue, blanks, count, call.aligned)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.count, *self.shape

    @property
    def kind(self) -> str:
        layout = "".join("nt"[flag] for flag in self.transposed)
        types = " ".join(map(str, self.dtypes)).replace("torch.", "")
        odd = "".join(f", {name} unaligned" for name, flag in zip("abc", self.aligned, strict=True) if not flag)
        return f"{layout} {types} {self.epilogue.name}{' no bias' * (self.arguments == (None,))}{odd}"

    @property
    def fp8(self) -> bool:
        return self.dtypes[0].itemsize == 1

    def candidates(self, facts: Facts) -> dict[str, Cublas | Kernel]:
        return candidates(facts, self.count, self.shape, self.dtypes, all(self.aligned), self.epilogue)

    def _scratch(self, context: Context) -> Call:
        (m, n, k), (a_type, b_type, out_type) = self.shape, self.dtypes
        generator = torch.Generator(context.device).manual_seed(0)

        def noise(shape: tuple[int, ...], dtype: torch.dtype, deviation: float = 1.0) -> Tensor:
            if not dtype.is_floating_point:
                return context.empty(*shape, dtype=dtype).random_(n, generator=generator)
            drawn = context.empty(*shape, dtype=torch.bfloat16 if dtype.itemsize == 1 else dtype)
            return drawn.normal_(std=deviation, generator=generator).to(dtype)

        def stack(rows: int, columns: int, dtype: torch.dtype, aligned: bool, deviation: float | None = None) -> Tensor:
            gap = -columns % (16 // dtype.itemsize) if aligned else int(columns * dtype.itemsize % 16 == 0)
            shape = (self.count, rows, columns + gap)
            return (noise(shape, dtype, deviation) if deviation else context.empty(*shape, dtype=dtype))[..., :columns]

        def operand(index: int, rows: int, columns: int) -> Tensor:
            rest = ((a_type, b_type)[index], self.aligned[index], k**-0.25 * (_FACTOR if self.fp8 else 1))
            return stack(columns, rows, *rest).mT if self.transposed[index] else stack(rows, columns, *rest)

        def scale(dtype: torch.dtype | None) -> Tensor | None:
            return fixed_scale(_FACTOR, context.device) if dtype and dtype.itemsize == 1 else None

        a, b = operand(0, m, k), operand(1, k, n)
        out = None if out_type is None else stack(m, n, out_type, self.aligned[2])
        flipped = None if scale(out_type) is None or out is None else context.empty(self.count, n, m, dtype=out.dtype)
        extra = out if self.epilogue is ACCUMULATE else None
        if self.epilogue.extra and extra is None and out is not None:
            extra = stack(m, n, out.dtype if flipped is None else FORWARD, self.aligned[2], 1.0)
        arguments = tuple(noise(x.shape, x.dtype, 0.25) if isinstance(x, Blank) else x for x in self.arguments)
        scales = (scale(a_type), scale(b_type), scale(out_type))
        return Call(a, b, out, self.epilogue, arguments, extra, flipped, scales)

    def trial(self, context: Context) -> Trial:
        call, (m, n, _) = self._scratch(context), self.shape
        every = 1 if m <= 1024 and m * n <= 2**23 else 61  # some rows from every tile
        rows = torch.arange(m - 1, -1, -every, device=context.device)
        out, scale = call.out, call.scales[2]
        written = call.extra if self.epilogue.extra == "written" else None

        def run(candidate: str) -> Tensor | None:
            return self.candidates(context.facts)[candidate].run(context, call)

        def sample(x: Tensor) -> Tensor:
            return (x.view(torch.uint8)[:, rows].view(x.dtype) if x.itemsize == 1 else x[:, rows]).float()

        @cache
        def product() -> Tensor:
            return sample(call.a) @ call.b.float() / (_FACTOR**2 if self.fp8 else 1)

        def is_right(candidate: str) -> bool:
            for x in out, call.flipped, written:
                if x is not None:
                    x.fill_(3.0 if self.epilogue is ACCUMULATE else torch.nan)
            if scale is not None:
                scale[PEAK] = 0
            given = None if call.extra is None else sample(call.extra)
            wanted, *second = self.epilogue.twin(product(), given, rows, *call.arguments)
            sums, unit = run(candidate), 1 if scale is None else 1 / _FACTOR

            checks = [] if written is None else [self._close(sample(written), second[0], written.dtype)]
            if sums is not None and self.epilogue.sum_axis == 1:
                checks.append(self._close(sums.sum(0)[rows], wanted[0].sum(1), torch.bfloat16))
            if out is not None:
                checks.append(self._close(sample(out) * unit, wanted, out.dtype))
                if sums is not None and self.epilogue.sum_axis == 0:
                    summed = torch.stack([x.float().sum(0) for x in out[0].split(4096)]).sum(0)
                    checks.append(self._close(sums.sum(0), summed * unit, out.dtype))
                if scale is not None and call.flipped is not None:
                    checks.append(torch.equal(out.view(torch.uint8), call.flipped.view(torch.uint8).mT))
                    checks.append(bool(0.9 * wanted.abs().max() < scale[PEAK] < torch.inf))
            return all(checks)

        return Trial(run, is_right)

    def _close(self, got: Tensor, wanted: Tensor, dtype: torch.dtype) -> bool:
        """Within twice the worst rounding to `dtype`, of that value and of a typical one of its matrix.

        FP8's sums are coarser.
        """
        step = max(torch.finfo(dtype).eps, 2**-5 if self.fp8 else 2**-7)
        typical = wanted.abs().mean((1, 2), keepdim=True) if wanted.dim() == 3 else wanted.abs().mean()
        return bool(((got - wanted).abs() <= step * (wanted.abs() + 2 * typical)).all())
