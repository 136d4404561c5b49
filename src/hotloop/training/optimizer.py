"""Clipping, and the update of every parameter. Nothing here waits for the device."""

from collections.abc import Iterable
from dataclasses import replace

import torch
from torch import Tensor

from hotloop.model.parameters import Parameters
from hotloop.ops.protocol import Update, Weight
from hotloop.training.muon import Muon


class Optimizer:
    """AdamW for everything, or with `muon` only for the tables and vectors. Vectors do not decay."""

    def __init__(self, parameters: Parameters, weight_decay: float, clip: float, muon: bool = False) -> None:
        self.parameters, self.weight_decay, self.clip = parameters, weight_decay, clip
        self.moments = parameters.master.new_zeros(2, len(parameters.master))
        self.updates = parameters.master.new_zeros((), dtype=torch.int32)  # skipped steps do not count
        self.muon = Muon(parameters, self.moments[0]) if muon else None
        self._owed = parameters.master.new_zeros(2)  # the clipping and rate of an update that is not complete

    def update(self, rate: Tensor, muon_rate: Tensor, enabled: Tensor, defer: bool = False) -> Tensor:
        """Applies the gradient, unless it is not finite, FP8 overflowed, or `enabled` is 0. Returns its norm.

        With `defer`, which is for AdamW, the matrices of all blocks but the first are left to `catch_up` or `finish`.
        """
        p = self.parameters
        with p.ops.context.aside():  # many tiny kernels, which can hide behind the norm's pass
            limit = self.clip * (enabled * ~p.scales.advance() if p.scales else enabled)
            middle = p.typical_row()  # from before the update, so that the same pass can write the centred copy
        norm = p.ops.norm(p.gradient)
        p.ops.context.join()
        clipping = limit / norm.clamp(min=self.clip)  # 0 for an infinite norm, NaN for NaN
        applies = clipping > 0
        self.updates += applies
        update = Update(clipping, rate, self.updates, self.weight_decay)

        if p.middle is not None:
            torch.where(applies, middle, p.middle, out=p.middle)
        with p.ops.context.aside(update):
            if defer:
                torch.stack([clipping, rate], out=self._owed)
            for part, decay in (p.positions, self.weight_decay), (p.vectors, 0.0):
                master, working, gradient, mean, variance = (
                    p.rows(x, part) for x in (p.master, p.working, p.gradient, *self.moments)
                )
                p.ops.adamw(Weight(master, working, gradient), mean, variance, replace(update, decay=decay))
        self._adamw(("wte",), slice(None), update)
        if self.muon:
            self.muon.apply(replace(update, rate=muon_rate))
        else:
            self._adamw(p.matrix_names, slice(1 if defer else None), update)
        p.ops.context.join()
        return norm

    def _adamw(self, names: Iterable[str], layers: slice, update: Update) -> None:
        p = self.parameters
        for name in names:
            mean, variance = (p.stacked(moment, name)[layers] for moment in self.moments)
            p.ops.adamw(p.stack(name, layers), mean, variance, update)

    def _pay(self, layers: slice) -> None:
        if layers.start < self.parameters.config.layers:
            clipping, rate = self._owed
            self._adamw(self.parameters.matrix_names, layers, Update(clipping, rate, self.updates, self.weight_decay))

    def catch_up(self, layer: int) -> None:
        """For the next forward to call before each block. It is updated while the block before it runs."""
        context = self.parameters.ops.context
        with context.aside():
            self._pay(slice(layer + 1, layer + 2))
        context.join_late()

    def finish(self) -> None:
        """Completes a deferred update now. The next `catch_up` then changes nothing."""
        self._pay(slice(1, None))
        self._owed.zero_()
