"""What identifies a dropout mask. The kernels and their PyTorch twin compute the same mask from it."""

from dataclasses import dataclass

from torch import Tensor

PHILOX_ROUNDS = 7  # the fewest with which Philox-4x32 passes BigCrush
FLAT_ROW = 1024  # for dropout on a tensor of any shape, so many elements count as a token

# A draw for sampling is a multiple of 1 / DRAWS. One that is refused is followed by (draw * REDRAW + 1) mod DRAWS,
# which sends neighbours far apart.
DRAWS, REDRAW = 2**24, 10368889


@dataclass(frozen=True)
class Dropout:
    rate: float
    state: Tensor  # a row of `Context.reserve`: the Philox seed and offset
    first_token: Tensor | int = 0  # where this micro-batch starts in the whole batch
    aligned: bool = True  # whether that is always a multiple of eight

    @property
    def threshold(self) -> int:
        """An element is dropped if its 16-bit draw is below this."""
        return min(round(self.rate * 65536), 65535)

    @property
    def gain(self) -> float:
        """What survivors are multiplied by."""
        return 1 / (1 - self.rate)
