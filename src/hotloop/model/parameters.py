"""The buffers that hold a model, and the views of them that the model and the optimizer use."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from hotloop.model.config import ModelConfig
from hotloop.model.layout import MATRICES, Buffer, Layout, block_shapes, vocabulary_tables
from hotloop.model.scales import GRADIENT, INPUT, WEIGHT, Scales
from hotloop.ops.protocol import Affine, Layers, Ops, Weight
from hotloop.runtime.fp8 import FORWARD, Fp8
from hotloop.runtime.transfer import host_zeros


@dataclass(frozen=True)
class BlockWeights:
    attention_norm: Affine
    qkv: Affine
    projection: Affine
    mlp_norm: Affine
    up: Affine
    down: Affine

    @property
    def layers(self) -> Layers:
        return [(self.attention_norm, self.qkv), (None, self.projection), (self.mlp_norm, self.up), (None, self.down)]


@dataclass(frozen=True)
class Weights:
    tokens: Weight  # the embedding reads its master
    positions: Weight
    blocks: list[BlockWeights]
    final_norm: Affine
    head: Weight  # usually `tokens` again. Its working copy is centred

    @property
    def layers(self) -> Layers:
        return [*(layer for block in self.blocks for layer in block.layers), (self.final_norm, Affine(self.head, None))]


class Parameters:
    """Masters, working copies and gradients. Of the matrices, only the `own` layers have masters here."""

    def __init__(
        self,
        config: ModelConfig,
        ops: Ops,
        fp8: bool = False,
        one_pass: bool = False,
        trainable: bool = True,
        own: range | None = None,
        offload: bool = False,
    ) -> None:
        """With `one_pass`, gradients are never added up, and so can be as narrow as activations.

        With `offload`, the matrices' masters are on the host.
        """
        self.config, self.ops, self.offload = config, ops, offload
        self.layout, device = Layout(config), ops.context.device
        self.own, self.head = range(config.layers) if own is None else own, vocabulary_tables(config)[-1]
        self.wide = torch.promote_types(ops.dtype, torch.float32)
        self.working = self.layout.zeros(ops.dtype, device)
        if ops.dtype != self.wide:
            self.master = self.state(self.own)
        else:  # whatever can be is its own working copy
            self.master = (
                replace(self.state(self.own), common=self.working.common) if offload else self.working.only(self.own)
            )
        narrow = one_pass and ops.narrow_gradients
        self.gradient = self.layout.zeros(ops.dtype if narrow else self.wide, device if trainable else "meta")
        # The head's narrow copies are centred on this row. That shifts all of a token's logits alike, which the softmax
        # ignores. Trained logits lie far from zero (near -100 in released GPT-2), where few bits are coarse.
        self.middle = None if ops.dtype == self.wide else self.master.common.new_zeros(config.width)
        # In FP8, a row of scales for the head and one for each matrix, and both layouts of their copies.
        self.scales = Scales(1 + config.layers * len(MATRICES), device) if fp8 else None
        self._fp8 = [self.layout.zeros(FORWARD, device) for _ in range(2 * fp8)]

    def state(self, layers: range) -> Buffer:
        """Zeros, of the masters' type and in their place."""
        if not self.offload:
            return self.layout.zeros(self.wide, self.ops.context.device, layers)
        matrices = host_zeros((len(layers), self.layout.layer.size), self.wide, self.ops.context.on_gpu)
        return replace(
            self.layout.zeros(self.wide, self.ops.context.device, range(0)), matrices=matrices, layers=layers
        )

    @property
    def operands(self) -> list[Buffer]:
        """What training's products read, and an update rewrites."""
        return self._fp8 or [self.working]

    def stack(self, name: str, layers: range, master: Tensor) -> Weight:
        """For a name that `Buffer.stacked` takes. `master` holds that stack's masters, wherever they are now."""
        working, gradient = (x.only(layers).stacked(name) for x in (self.working, self.gradient))
        plain = Weight(master, working, gradient, middle=self.middle if name == self.head else None)
        if not (self.scales and name in (self.head, *MATRICES)):
            return plain
        rows, flipped = (x.only(layers).stacked(name) for x in self._fp8)
        table = self.scales.table[:1]
        if name in MATRICES:
            table = self.scales.table[1 + MATRICES.index(name) :: len(MATRICES)][layers.start : layers.stop]
        fp8 = Fp8(rows, flipped.view(rows.mT.shape), table[:, WEIGHT])
        return replace(plain, fp8=fp8, input_scale=table[:, INPUT], gradient_scale=table[:, GRADIENT])

    def weights(self, accumulate: bool = False, training: bool = True) -> Weights:
        """The views that the model uses. `accumulate` says whether backward adds to the gradients or overwrites them.

        FP8 is used only for `training`, so that evaluation neither touches the scales nor depends on them.
        """

        def weight(path: str) -> Weight:
            working = self.working.view(path)
            master = self.master.view(path) if self.master.holds(path) else working.to("meta", self.wide)
            return Weight(master, working, self.gradient.view(path), accumulate, training)

        def matrix(path: str, name: str, layer: int) -> Weight:
            plain = weight(path)
            stack = self.stack(name, range(layer, layer + 1), plain.master[None])
            if not (training and stack.fp8):
                return plain
            assert stack.input_scale is not None and stack.gradient_scale is not None
            fp8 = Fp8(stack.fp8.rows[0], stack.fp8.flipped[0], stack.fp8.scale[0])
            return replace(plain, fp8=fp8, input_scale=stack.input_scale[0], gradient_scale=stack.gradient_scale[0])

        def affine(name: str, layer: int | None = None) -> Affine:
            path = name if layer is None else f"h.{layer}.{name}"
            main = matrix(f"{path}.weight", name, layer or 0) if name in MATRICES else weight(f"{path}.weight")
            return Affine(main, weight(f"{path}.bias") if self.config.bias else None)

        names, head = block_shapes(self.config), matrix(f"{self.head}.weight", self.head, 0)
        blocks = [BlockWeights(*(affine(name, layer) for name in names)) for layer in range(self.config.layers)]
        tokens = head if self.config.tied else weight("wte.weight")
        return Weights(tokens, weight("wpe.weight"), blocks, affine("ln_f"), head)

    def initialise(self, seed: int) -> None:
        """GPT-2's scheme: deviation 0.02, and less for the layers that add to the residual stream."""
        context, held = self.ops.context, self.master.named()
        generator = torch.Generator(context.device).manual_seed(seed)
        for name, shape in self.layout.shapes.items():  # all are drawn, so that none depends on which are held
            values = context.empty(*shape, dtype=self.wide)
            if len(shape) == 1:
                values.fill_(name.endswith("weight"))
            else:
                depth = 2 * self.config.layers if "c_proj" in name else 1
                values.normal_(std=0.02 / math.sqrt(depth), generator=generator)
            if name in held:
                held[name].copy_(values)
        self.refresh()

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        for name, values in self.master.named().items():
            values.copy_(tensors[name])
        self.refresh()

    def refresh(self) -> None:
        """Derives the 16-bit copies from the masters. The FP8 copies follow from an update, even a skipped one."""
        self.centre()
        self.narrow()

    def centre(self) -> None:
        """Chooses `middle` anew. The copies are out of date until `narrow`."""
        if self.middle is not None:
            self.middle.copy_(self.typical_row())

    def narrow(self) -> None:
        """Rewrites only the 16-bit copies. In FP8, updates leave those of the head and the matrices behind."""
        if self.middle is not None or self.offload:
            self.ops.cast(self.master.matrices, self.working.only(self.own).matrices)
        if self.middle is not None:
            self.ops.cast(self.master.common, self.working.common)
            torch.sub(self.master.stacked(self.head), self.middle, out=self.working.stacked(self.head))

    def typical_row(self) -> Tensor:
        """A row near the mean of the head. Any such row serves as `middle`, so a sample is enough."""
        vocabulary = self.config.vocabulary
        return self.master.stacked(self.head)[0, : vocabulary : max(1, vocabulary // 64)].mean(0)

    def are_finite(self) -> bool:
        return math.isfinite(float(self.master.common.sum()) + float(self.master.matrices.sum()))
