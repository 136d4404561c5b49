"""What a backend must provide. Activations are (tokens, width), in the backend's `dtype`.

Ops are as coarse as the fusions. A backward op returns the gradient of its input, and stores those of its parameters.
An op whose result goes into a matrix product is told the `reader`, the weight of that product, and writes the form that
it wants. The model only carries these operands, and whatever is typed `Saved`, from one op to another.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import Fp8, Operand
from hotloop.runtime.random import Dropout

Saved = Any

SMALL_BATCH = 8192  # tokens, up to which a product's last wave of tiles leaves much of a GPU idle
BETAS, EPSILON = (0.9, 0.95), 1e-8  # of AdamW


@dataclass(frozen=True)
class Weight:
    """One parameter, or a stack of them, as views of the flat buffers."""

    master: Tensor
    working: Tensor  # what matrix products read: a 16-bit copy, or the master itself
    gradient: Tensor
    accumulate: bool = False  # whether backward adds to `gradient`, or overwrites it
    trained: bool = True  # whether its gradient is wanted
    middle: Tensor | None = None  # a row that the working copies have subtracted from each of theirs
    # Set if its products are in FP8: the copy that they read instead, and the scales of their other operands.
    fp8: Fp8 | None = None
    input_scale: Tensor | None = None
    gradient_scale: Tensor | None = None

    @property
    def operand(self) -> Operand:
        return self.working if self.fp8 is None else self.fp8


@dataclass(frozen=True)
class Affine:
    """The parameters of a linear layer, whose weight is (in, out), or of a layer norm."""

    weight: Weight
    bias: Weight | None


Layers = list[tuple[Affine | None, Affine]]  # linear layers, each behind its norm if it has one


@dataclass(frozen=True)
class Stream:
    """The residual stream: residual + dropout(branch + the source's bias). The next norm does what is left of that."""

    residual: Tensor | None  # None if there is none to add. Any bias is then already in `branch`
    branch: Tensor
    source: Affine | None  # the layer that made the branch
    dropout: Dropout | None

    @property
    def pending_bias(self) -> Tensor | None:
        return self.source.bias.master if self.source and self.source.bias and self.residual is not None else None


@dataclass(frozen=True)
class StreamGradient:
    residual: Tensor
    branch: Operand


@dataclass(frozen=True)
class Update:
    """What one update has in common for many parameters. The tensors are scalars on the device."""

    clipping: Tensor  # what the gradient is multiplied by. Unless it is positive, masters and moments stay as they are
    rate: Tensor
    count: Tensor  # of updates so far, this one included
    decay: float


class Ops(Protocol):
    context: Context
    dtype: torch.dtype
    narrow_gradients: bool  # whether it gains by storing the gradients of a single pass in `dtype`
    name: str
    fixed_shapes: bool  # whether each new shape costs much to `prepare`

    def prepare(self, *works: Callable[[], None]) -> list[Callable[[], None]]:
        """For each work, the fastest way to do it again and again. Call it inside `with context`.

        A work reads and writes the same tensors every time. Preparing may call it, but then launches no kernel.
        """

    def embed(self, tokens: Tensor, positions: Tensor, token_table: Weight, position_table: Weight) -> Tensor: ...

    def index(self, tokens: Tensor, positions: Tensor) -> Saved:
        """What `embed_backward` needs to know of the ids. Called early, so that it can be worked out meanwhile."""

    def embed_backward(self, d_out: Tensor, index: Saved, token_table: Weight, position_table: Weight) -> None:
        """Always adds to the token table's gradient, which a tied head has started."""

    def add_norm(self, stream: Stream, norm: Affine, epsilon: float, reader: Weight) -> tuple[Tensor, Operand, Saved]:
        """Returns the stream's sum and its layer norm."""

    def add_norm_backward(self, d_sum: Tensor | None, d_normed: Tensor, saved: Saved) -> StreamGradient:
        """Stores the gradients of the norm and of the bias of the stream's source."""

    def linear(self, x: Operand, layer: Affine) -> Tensor: ...

    def linear_add(self, x: Operand, layer: Affine, residual: Tensor, dropout: Dropout | None) -> Stream: ...

    def linear_gelu(self, x: Operand, layer: Affine, exact: bool, reader: Weight) -> tuple[Operand, Saved]: ...

    def linear_backward(self, d_out: Operand, x: Operand, weight: Weight) -> Tensor:
        """The gradient of a bias is left to the op that made `d_out`, which had it in registers."""

    def linear_backward_gelu(self, d_out: Operand, x: Operand, weight: Weight, saved: Saved) -> Operand:
        """Goes back through a linear layer, and on through the GELU that made its `x`."""

    def pack(self, positions: Tensor) -> Saved:
        """What attention needs to know of documents laid end to end, in each of which positions count from 0."""

    def attention(
        self, qkv: Tensor, packing: Saved, heads: int, scale: float, dropout: Dropout | None, reader: Weight
    ) -> tuple[Operand, Saved]:
        """The scores are multiplied by `scale`."""

    def attention_backward(self, d_out: Tensor, saved: Saved, source: Affine) -> Operand:
        """`source` is the layer that made `qkv`."""

    def head(self, x: Tensor, table: Weight, out: Tensor) -> None:
        """Fills `out` with float32 logits for all rows of `table`. Each token's are shifted by a number of its own."""

    def head_loss(self, x: Operand, table: Weight, vocabulary: int, targets: Tensor) -> Tensor:
        """Each token's cross-entropy over the first `vocabulary` rows of `table`. Zero where the target is negative."""

    def head_loss_backward(
        self, x: Operand, table: Weight, vocabulary: int, targets: Tensor, scale: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The same losses, and the gradient of the sum of scale * them. One op, as the logits are too large to keep.

        `scale` is one number or, except in FP8, one for each token.
        """

    # The update. Weights are stacks (count, rows, columns), and an op that changes one rewrites its `operand`.

    def cast(self, source: Tensor, target: Tensor) -> None:
        """Copies between contiguous tensors, and rounds to the target's type. The source may be pinned on the host."""

    def squares(self, x: Tensor) -> Tensor:
        """The sum of those of a flat vector."""

    def adamw(self, weight: Weight, mean: Tensor, variance: Tensor, update: Update) -> None: ...

    def nesterov(self, weight: Weight, momentum: Tensor, beta: float, update: Update, direction: Tensor) -> None:
        """momentum = beta * momentum + gradient, and direction = gradient + beta * momentum."""

    def descend(self, weight: Weight, direction: Tensor, gain: float, update: Update) -> None:
        """master -= rate * (gain * direction + decay * master)"""

    def batched_matmul(self, a: Tensor, b: Tensor, out: Tensor) -> None:
        """For stacks with any strides between rows and between matrices."""

    def quadratic(self, a: Tensor, coefficients: Tensor) -> Tensor:
        """c0 I + c1 A + c2 A @ A for a stack of square matrices, with `coefficients` (count, 3)."""


class DecodingOps(Ops, Protocol):
    """For one new token of each of several texts."""

    def attend_cached(self, qkv: Tensor, cache: Tensor, slots: Tensor, positions: Tensor, scale: float) -> Operand:
        """Adds each row's key and value to `cache`, (slots, 2, heads, context, size), and attends to all up to them."""

    def sample(self, logits: Tensor, settings: Tensor, draws: Tensor, out: Tensor) -> None:
        """Picks a token for each row. `settings` is (3, rows): temperature, then top-k, then top-p, applied in turn.

        Tokens that tie with the last one kept are kept too. In order of id, the kept ones share out [0, 1) by their
        probabilities, and the row's number in `draws` falls to one of them. If the likelier ones reach top-p without
        it, they share out the next draw.
        """
