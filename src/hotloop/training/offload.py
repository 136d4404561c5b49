"""Streaming the optimizer's state through the device, for when it is kept on the host.

A tile is one matrix's masters and moments. While it is updated and sent back from one buffer, the next arrives in the
other, so the link is busy in both directions.
"""

from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from hotloop.runtime.context import Context


class Ferry:
    def __init__(self, context: Context, parts: int, size: int, dtype: torch.dtype) -> None:
        """A tile has up to `parts` tensors of up to `size` elements."""
        self._module = torch.get_device_module(context.device)
        self._buffers = context.empty(2, parts, size, dtype=dtype)
        self._inbound, self._outbound = self._module.Stream(), self._module.Stream()

    def carry(self, tiles: Iterable[list[Tensor]]) -> Iterator[list[Tensor]]:
        """Yields a copy of each tile on the device. What the current stream makes of it is written back."""
        module, inbound, outbound = self._module, self._inbound, self._outbound
        main = module.current_stream()
        inbound.wait_stream(main)
        outbound.wait_stream(main)
        for index, tile in enumerate(tiles):
            copies = [row[: x.numel()].view(x.shape) for row, x in zip(self._buffers[index % 2], tile, strict=False)]
            with module.stream(inbound):
                for copy, x in zip(copies, tile, strict=True):
                    copy.copy_(x, non_blocking=True)
            main.wait_stream(inbound)
            inbound.wait_stream(outbound)  # the next tile may come once the one before this has left
            yield copies
            outbound.wait_stream(main)
            with module.stream(outbound):
                for copy, x in zip(copies, tile, strict=True):
                    x.copy_(copy, non_blocking=True)
        main.wait_stream(inbound)
        main.wait_stream(outbound)
