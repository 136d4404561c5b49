"""The scales of FP8 training: one for each operand of each matrix product, all in one table on the device.

Kernels cannot know a tensor's largest value before they have written it, so a step uses factors chosen from the steps
before, with room to spare. If a value outgrows that room, the update is skipped and the factor corrected.
"""

import torch
from torch import Tensor

from hotloop.runtime.fp8 import BACKWARD, FACTOR, FORWARD, INVERSE, PEAK, REFERENCE

INPUT, WEIGHT, GRADIENT = range(3)

_HEADROOM = (8, 2, 256)  # at least this many times the recent peak fits. Gradients jump most, and have range to spare
_MEMORY = 0.97  # the share of a peak that is remembered after a step
_MOST_REMEMBERED = 4  # times the present peak, so that a lasting fall is followed at once


class Scales:
    def __init__(self, matrices: int, device: torch.device) -> None:
        self.table = torch.zeros(matrices, 3, 4, device=device)
        self.overflowed = torch.zeros((), dtype=torch.bool, device=device)  # in the last step
        self._limits = torch.tensor([torch.finfo(dtype).max for dtype in (FORWARD, FORWARD, BACKWARD)], device=device)
        self._aims = self._limits / torch.tensor(_HEADROOM, device=device)
        self.reset()

    def reset(self) -> None:
        self.table.zero_()
        self.table[..., FACTOR] = self.table[..., INVERSE] = 1

    def advance(self) -> Tensor:
        """Chooses the next step's factors from this step's peaks. Returns whether anything in this step saturated."""
        inverse, factor, peak, reference = (self.table[..., index] for index in (INVERSE, FACTOR, PEAK, REFERENCE))
        torch.any(peak * factor > self._limits, out=self.overflowed)
        peak.nan_to_num_(posinf=0.0)
        reference.mul_(_MEMORY).clamp_(peak, _MOST_REMEMBERED * peak)
        fitting = (self._aims / reference).clamp_(2.0**-60, 2.0**60)
        power_of_two = (fitting.view(torch.int32) & 0x7F800000).view(torch.float32)  # the mantissa is cleared
        torch.where(reference > 0, power_of_two, factor, out=factor)
        torch.reciprocal(factor, out=inverse)
        peak.zero_()
        return self.overflowed
