"""The entry to matrix products: names the problem, looks it up in the plan, and runs the chosen candidate."""

from typing import Any

from torch import Tensor

from hotloop.kernels.gemm.call import Call
from hotloop.kernels.gemm.epilogues import ACCUMULATE, PLAIN, Epilogue
from hotloop.kernels.gemm.product import Product
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import Fp8, Operand, parts


def _stacked(x: Tensor | None) -> Any:
    """A single matrix gets the stride that a stack of them would have. Any other might count as unaligned."""
    if x is None or (x.dim() == 3 and len(x) > 1):
        return x
    (rows, columns), (row, column) = x.shape[-2:], x.stride()[-2:]
    return x.as_strided((1, rows, columns), (max(rows * row, columns * column), row, column))


def matmul(
    context: Context,
    a: Operand,
    b: Operand,
    out: Operand | None,
    epilogue: Epilogue = PLAIN,
    *arguments: Any,
    extra: Tensor | None = None,
) -> Tensor | None:
    """out = epilogue(a @ b), for matrices or stacks of them. Returns the epilogue's partial sums, if it has any.

    `a` and `b` may be transposed views.
    """
    left, _, a_scale = parts(a)
    right, b_scale = (b.flipped.T, b.scale) if isinstance(b, Fp8) else (b, None)
    result, flipped, out_scale = parts(out)
    call = Call(
        _stacked(left),
        _stacked(right),
        _stacked(result),
        epilogue,
        arguments,
        _stacked(result if epilogue is ACCUMULATE else extra),
        _stacked(flipped),
        (a_scale, b_scale, out_scale),
    )
    product = Product.of(call)
    return product.candidates(context.facts)[context.choose(product)].run(context, call)
