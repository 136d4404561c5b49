"""Clipping and AdamW over the flat buffers. Nothing here waits for the device."""

import torch
from torch import Tensor

from hotloop.model.parameters import Parameters
from hotloop.ops.protocol import AdamW, Weight


class Optimizer:
    def __init__(self, parameters: Parameters, weight_decay: float, clip: float) -> None:
        self.parameters, self.weight_decay, self.clip = parameters, weight_decay, clip
        self.moments = parameters.master.new_zeros(2, len(parameters.master))
        self.updates = parameters.master.new_zeros((), dtype=torch.int32)  # skipped steps do not count

    def update(self, rate: Tensor) -> Tensor:
        """Applies the gradient, unless it is not finite. Returns its norm before clipping."""
        p = self.parameters
        norm = p.ops.norm(p.gradient)
        clipping = (self.clip / (norm + 1e-6)).clamp_(max=1)  # 0 for an infinite norm, NaN for NaN
        self.updates += clipping > 0
        step = AdamW(clipping, rate, self.updates)
        for part, decay in (p.tables, self.weight_decay), (p.matrices, self.weight_decay), (p.vectors, 0.0):
            master = p.master[part]
            working = master if part is p.tables else p.working[part]  # the head's copy is written centred, below
            p.ops.adamw(Weight(master, working, p.gradient[part]), self.moments[:, part], decay, step)
        p.centre_head()
        return norm
