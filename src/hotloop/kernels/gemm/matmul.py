"""The entry to matrix products: names the problem, looks it up in the plan, and runs the chosen candidate."""

from typing import Any

from torch import Tensor

from hotloop.kernels.gemm.call import Call
from hotloop.kernels.gemm.epilogues import ACCUMULATE, PLAIN, Epilogue
from hotloop.kernels.gemm.product import Product
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import Fp8, Operand, parts


def _stacked(x: Tensor | None) -> Any:
    return x[None] if x is not None and x.dim() == 2 else x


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
    result, flipped, out_scale = (None, None, None) if out is None else parts(out)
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
