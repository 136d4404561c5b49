"""GPT-2, forward and backward, written once against the ops. Backward reads as forward reversed."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice, repeat

from torch import Tensor

from hotloop.model.config import ModelConfig
from hotloop.model.parameters import BlockWeights, Weights
from hotloop.ops.protocol import Ops, Saved, Stream, StreamGradient, Weight
from hotloop.runtime.fp8 import Fp8, Operand
from hotloop.runtime.random import Dropout

Attend = Callable[[Tensor, Dropout | None, Weight], tuple[Operand, Saved]]
Dropouts = Iterator[Dropout | None]  # one for each place where dropout applies, in the order of forward


@dataclass(frozen=True)
class BlockSaved:
    attention_norm: Saved
    attention_input: Operand
    attention: Saved
    mixed: Operand
    mlp_norm: Saved
    mlp_input: Operand
    gelu: Saved
    hidden: Operand


BlockAgain = Callable[[], tuple[Stream, BlockSaved]]


def block(
    ops: Ops, config: ModelConfig, w: BlockWeights, stream: Stream, attend: Attend, dropouts: Sequence[Dropout | None]
) -> tuple[Stream, BlockSaved]:
    x, attention_input, attention_norm = ops.add_norm(stream, w.attention_norm, config.epsilon, w.qkv.weight)
    mixed, attention = attend(ops.linear(attention_input, w.qkv), dropouts[0], w.projection.weight)
    stream = ops.linear_add(mixed, w.projection, x, dropouts[1])

    x, mlp_input, mlp_norm = ops.add_norm(stream, w.mlp_norm, config.epsilon, w.up.weight)
    hidden, gelu = ops.linear_gelu(mlp_input, w.up, config.exact_gelu, w.down.weight)
    stream = ops.linear_add(hidden, w.down, x, dropouts[2])
    return stream, BlockSaved(attention_norm, attention_input, attention, mixed, mlp_norm, mlp_input, gelu, hidden)


def block_backward(ops: Ops, w: BlockWeights, saved: BlockSaved, d_stream: StreamGradient) -> StreamGradient:
    d_up = ops.linear_backward_gelu(d_stream.branch, saved.hidden, w.down.weight, saved.gelu)
    d_input = ops.linear_backward(d_up, saved.mlp_input, w.up.weight)
    d_stream = ops.add_norm_backward(d_stream.residual, d_input, saved.mlp_norm)

    d_mixed = ops.linear_backward(d_stream.branch, saved.mixed, w.projection.weight)
    d_qkv = ops.attention_backward(d_mixed, saved.attention, w.qkv)
    d_input = ops.linear_backward(d_qkv, saved.attention_input, w.qkv.weight)
    return ops.add_norm_backward(d_stream.residual, d_input, saved.attention_norm)


@dataclass(frozen=True)
class GPT2:
    """`tokens`, `positions` and `targets` are flat. A position of 0 starts a document; a negative target is ignored."""

    ops: Ops
    config: ModelConfig
    weights: Weights
    recompute: bool = False  # whether backward runs each block again, so that forward need keep only its input
    before_block: Callable[[int], None] = lambda layer: None  # after this, forward reads that block's weights
    after_backward: Callable[[int], None] = lambda layer: None  # before this, that block's gradients have been queued

    def packed(self, positions: Tensor) -> list[Attend]:
        """Causal attention within each document, for each layer."""
        config, packing = self.config, self.ops.pack(positions)

        def attend(scale: float, qkv: Tensor, dropout: Dropout | None, reader: Weight) -> tuple[Operand, Saved]:
            return self.ops.attention(qkv, packing, config.heads, scale, dropout, reader)

        return [partial(attend, config.attention_scale(layer)) for layer in range(config.layers)]

    def _forward(
        self,
        tokens: Tensor,
        positions: Tensor,
        dropouts: Dropouts,
        tape: list[BlockSaved | BlockAgain] | None = None,
        attends: Iterable[Attend] | None = None,
    ) -> tuple[Operand, Saved]:
        """The final norm's output. What backward needs of each block goes on `tape`, if there is one."""
        ops, config, w = self.ops, self.config, self.weights
        attends = attends or self.packed(positions)
        stream = Stream(None, ops.embed(tokens, positions, w.tokens, w.positions), None, next(dropouts))
        for layer, (block_weights, attend) in enumerate(zip(w.blocks, attends, strict=True)):
            self.before_block(layer)
            run = partial(block, ops, config, block_weights, stream, attend, list(islice(dropouts, 3)))
            stream, saved = run()
            if tape is not None:
                tape.append(run if self.recompute else saved)
        return ops.add_norm(stream, w.final_norm, config.epsilon, w.head)[1:]

    def hidden(self, tokens: Tensor, positions: Tensor, attends: Iterable[Attend] | None = None) -> Tensor:
        """What the head reads, without dropout. `attends`, one for each layer, replaces `packed`."""
        x, _ = self._forward(tokens, positions, repeat(None), attends=attends)
        assert not isinstance(x, Fp8), "FP8 is for training only"
        return x

    def losses(self, tokens: Tensor, positions: Tensor, targets: Tensor) -> Tensor:
        """Each token's loss, without dropout."""
        x, _ = self._forward(tokens, positions, repeat(None))
        return self.ops.head_loss(x, self.weights.head, self.config.vocabulary, targets)

    def backpropagate(
        self, tokens: Tensor, positions: Tensor, targets: Tensor, scale: Tensor, dropouts: Dropouts
    ) -> Tensor:
        """Returns each token's loss, and stores the gradient of scale * their sum in the weights."""
        ops, w = self.ops, self.weights
        tape: list[BlockSaved | BlockAgain] = []
        index = ops.index(tokens, positions)
        x, final_norm = self._forward(tokens, positions, dropouts, tape)
        ops.context.join()
        losses, d_x = ops.head_loss_backward(x, w.head, self.config.vocabulary, targets, scale)
        d_stream = ops.add_norm_backward(None, d_x, final_norm)
        for layer in reversed(range(self.config.layers)):
            saved = tape.pop()
            saved = saved if isinstance(saved, BlockSaved) else saved()[1]
            d_stream = block_backward(ops, w.blocks[layer], saved, d_stream)
            self.after_backward(layer)
            ops.context.join_late()  # the gradients of the block above are complete, and its activations can go
        assert isinstance(d_stream.branch, Tensor)  # no product reads it
        if not (self.config.tied or w.tokens.accumulate):
            w.tokens.gradient.zero_()
        ops.embed_backward(d_stream.branch, index, w.tokens, w.positions)
        ops.context.join()
        return losses
