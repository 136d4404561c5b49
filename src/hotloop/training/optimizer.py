"""Clipping, and the update of every parameter. Nothing here waits for the device."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from hotloop.model.layout import MATRICES, Buffer, vocabulary_tables
from hotloop.model.parameters import Parameters
from hotloop.ops.protocol import Update
from hotloop.training.muon import Muon
from hotloop.training.offload import Ferry
from hotloop.training.parallel import Group

_FIRST_LOSS_SCALE = 2.0**14
_UPDATES_TO_DOUBLE = 1000


class Optimizer:
    """AdamW for everything, or with `muon` only for the tables and vectors. Vectors do not decay."""

    def __init__(
        self, parameters: Parameters, weight_decay: float, clip: float, muon: bool = False, group: Group | None = None
    ) -> None:
        p = self.parameters = parameters
        self.weight_decay, self.clip, self.group = weight_decay, clip, group or Group()
        self.muon = Muon(p.ops, p.wide) if muon else None
        self.mean, self.variance = p.state(p.own), p.state(range(0) if muon else p.own)
        self.updates = p.master.common.new_zeros((), dtype=torch.int32)  # skipped steps do not count
        # In fp16 the loss is multiplied by this, or small gradients would vanish.
        self.loss_scale = p.master.common.new_tensor(_FIRST_LOSS_SCALE) if p.ops.dtype == torch.float16 else None
        self._owed = p.master.common.new_zeros(2)  # the clipping and rate of an update that is not complete
        self._of_matrices = [p.master, self.mean, self.variance][: 2 if muon else 3]
        largest = max(p.working.stacked(name)[0].numel() for name in MATRICES)
        self._ferry = Ferry(p.ops.context, len(self._of_matrices), largest, p.wide) if p.offload else None
        self.group.gather(p.working)

    @property
    def buffers(self) -> dict[str, Buffer]:
        """With `scalars`, all that later updates depend on."""
        return {"master": self.parameters.master, "mean": self.mean, "variance": self.variance}

    @property
    def scalars(self) -> dict[str, Tensor]:
        p = self.parameters
        scales = p.scales.table if p.scales else None
        named = {"updates": self.updates, "loss_scale": self.loss_scale, "middle": p.middle, "scales": scales}
        return {name: x for name, x in named.items() if x is not None}

    def hand_over(self, layer: int) -> None:
        """For the last backward of a step to call after each block."""
        with self.parameters.ops.context.aside():  # where the last of its gradients are made
            self.group.hand_over(self.parameters.gradient, layer)

    def update(self, rate: Tensor, muon_rate: Tensor, enabled: Tensor, defer: bool = False) -> Tensor:
        """Applies the gradient, unless it is not finite, FP8 overflowed, or `enabled` is 0. Returns its norm.

        With `defer`, which is for AdamW, the matrices of all blocks but the first are left to `catch_up` or `finish`.
        """
        p, context = self.parameters, self.parameters.ops.context
        self.group.settle(p.gradient)
        if p.scales:
            self.group.max(p.scales.table)  # only the peaks differ
        with context.aside():  # many tiny kernels, which can hide behind the matrices' norm
            limit = self.clip * (enabled * ~p.scales.advance() if p.scales else enabled)
            middle = None if p.middle is None else p.typical_row()  # from before the update, which then writes the copy
            common = p.ops.squares(p.gradient.common)
        own = self.group.sum(p.ops.squares(p.gradient.only(p.own).matrices.flatten()))
        context.join()
        norm = (common + own).sqrt()
        if self.loss_scale is not None:
            norm, limit = norm / self.loss_scale, limit / self.loss_scale
        clipping = limit / norm.clamp(min=self.clip)  # 0 for an infinite norm, NaN for NaN
        applies = clipping > 0
        self.updates += applies
        if self.loss_scale is not None:
            self.loss_scale *= torch.where(applies, 1.0 + (self.updates % _UPDATES_TO_DOUBLE == 0), 0.5)
            self.loss_scale.clamp_(2.0**-14, 2.0**24)
        if p.middle is not None and middle is not None:
            torch.where(applies, middle, p.middle, out=p.middle)
        self._apply(Update(clipping, rate, self.updates, self.weight_decay), muon_rate, defer)
        return norm

    def publish(self) -> None:
        """Writes every copy of the weights from the masters, by an update that changes nothing."""
        self.narrow()
        if self.parameters.scales:
            zero = self._owed.new_zeros(())
            self._apply(Update(zero, zero, self.updates, 0.0), zero, defer=False)

    def narrow(self) -> None:
        self.parameters.narrow()
        self.group.gather(self.parameters.working)

    def _apply(self, update: Update, muon_rate: Tensor, defer: bool) -> None:
        p = self.parameters
        with p.ops.context.aside(update):
            if defer:
                torch.stack([update.clipping, update.rate], out=self._owed)
            self._update_common(["wpe"], update)
            self._update_common(["vectors"], replace(update, decay=0.0))
        self._update_common(vocabulary_tables(p.config), update)
        self._update_matrices(p.own[:1] if defer else p.own, replace(update, rate=muon_rate) if self.muon else update)
        for copies in p.operands:
            self.group.gather(copies)
        p.ops.context.join()

    def _update_common(self, names: Iterable[str], update: Update) -> None:
        p = self.parameters
        for name in names:
            master, mean, variance = (buffer.stacked(name) for buffer in self.buffers.values())
            p.ops.adamw(p.stack(name, p.own, master), mean, variance, update)

    def _update_matrices(self, layers: range, update: Update) -> None:
        p, at_once = self.parameters, 1 if self._ferry else max(len(layers), 1)
        places = [(name, layers[at : at + at_once]) for name in MATRICES for at in range(0, len(layers), at_once)]
        tiles = ([buffer.only(some).stacked(name) for buffer in self._of_matrices] for name, some in places)
        for (name, some), tile in zip(places, self._ferry.carry(tiles) if self._ferry else tiles, strict=True):
            weight = p.stack(name, some, tile[0])
            if self.muon:
                self.muon.descend(p.ops, weight, tile[1], 3 if name == "attn.c_attn" else 1, update)
            else:
                p.ops.adamw(weight, tile[1], tile[2], update)

    def _pay(self, layers: range) -> None:
        clipping, rate = self._owed
        self._update_matrices(layers, Update(clipping, rate, self.updates, self.weight_decay))

    def catch_up(self, layer: int) -> None:
        """For the next forward to call before each block. It is updated while the block before it runs."""
        context = self.parameters.ops.context
        with context.aside():
            self._pay(self.parameters.own[layer + 1 : layer + 2])
        context.join_late()

    def finish(self) -> None:
        """Completes a deferred update now. The next `catch_up` then changes nothing."""
        self._pay(self.parameters.own[1:])
        self._owed.zero_()
