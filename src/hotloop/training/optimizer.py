"""Clipping, and the update of every parameter. Nothing here waits for the device."""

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

    def update(self, rate: Tensor, muon_rate: Tensor, enabled: Tensor) -> Tensor:
        """Applies the gradient, unless it is not finite, FP8 overflowed, or `enabled` is 0. Returns its norm."""
        p = self.parameters
        norm = p.ops.norm(p.gradient)
        clipping = self.clip / norm.clamp(min=self.clip) * enabled  # 0 for an infinite norm, NaN for NaN
        if p.scales:
            clipping *= ~p.scales.advance()
        self.updates += clipping > 0
        update = Update(clipping, rate, self.updates, self.weight_decay)

        if p.middle is not None:  # from before the update, so that the same pass can write the centred copies
            torch.where(clipping > 0, p.typical_row(), p.middle, out=p.middle)
        for name in ("wte",) if self.muon else ("wte", *p.matrix_names):
            p.ops.adamw(p.stack(name), p.stacked(self.moments[0], name), p.stacked(self.moments[1], name), update)
        for part, decay in (p.positions, self.weight_decay), (p.vectors, 0.0):
            master, working, gradient, mean, variance = (
                p.rows(x, part) for x in (p.master, p.working, p.gradient, *self.moments)
            )
            p.ops.adamw(Weight(master, working, gradient), mean, variance, replace(update, decay=decay))
        if self.muon:
            self.muon.apply(replace(update, rate=muon_rate))
        return norm
