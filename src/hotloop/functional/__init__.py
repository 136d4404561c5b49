"""hotloop's kernels as PyTorch ops, for any model. Arguments follow `torch.nn.functional`.

Each function checks its arguments and calls ops of `torch.ops.hotloop`, which have autograd and work under
`torch.compile`. An op launches the kernels (`launching.py`) or, where they do not apply, as on a CPU, calls PyTorch.
"""

from hotloop.functional.attending import attention
from hotloop.functional.losses import linear_cross_entropy
from hotloop.functional.norms import layer_norm
from hotloop.functional.pointwise import add, cast, dropout, gelu
from hotloop.functional.products import batched_matmul, linear_gelu
from hotloop.functional.tables import embedding

__all__ = [
    "add",
    "attention",
    "batched_matmul",
    "cast",
    "dropout",
    "embedding",
    "gelu",
    "layer_norm",
    "linear_cross_entropy",
    "linear_gelu",
]
