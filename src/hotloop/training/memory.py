"""How a run is fitted into memory, and the refusal of what cannot fit."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import product

import torch

from hotloop.errors import DeviceError, UserError
from hotloop.model.layout import Layout
from hotloop.ops.protocol import Ops
from hotloop.ops.twin import TwinOps
from hotloop.runtime.device import available_memory, find_device
from hotloop.training.options import Options
from hotloop.training.parallel import Group
from hotloop.training.recipe import Recipe

_GIB = 2**30
_OUTSIDE = _GIB / 2  # kernels, graphs and libraries' workspaces
MAX_BATCH_TOKENS = 2**26
MAX_PASS_TOKENS = 2**21  # well inside what a launch grid can count


@contextmanager
def device_failures() -> Iterator[None]:
    """For when the estimate was too low, or the GPU faults: PyTorch's errors, as ones that name the fix."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise UserError(
            "The GPU ran out of memory. Lower --micro-batch-tokens, or add --recompute or --offload."
        ) from error
    except torch.AcceleratorError as error:
        raise DeviceError(f"The GPU reported a fault. Run with --no-graph to learn in which op. {error}") from error


@dataclass(frozen=True)
class Fit:
    rows: int  # windows in one pass
    recompute: bool = False
    offload: bool = False
    save_in_place: bool = False  # the host has no room for a second copy of the state, so training waits for saving


class Budget:
    """Estimates in bytes. The buffers are exact, and scratch memory has a margin for the allocator's waste."""

    def __init__(self, recipe: Recipe, ops: Ops, group: Group, fp8: bool) -> None:
        self.recipe, self.ops, self.group, self.fp8 = recipe, ops, group, fp8
        layout, layers = Layout(recipe.model), recipe.model.layers
        self._common, self._layer, self._own = layout.common.size, layout.layer.size, -(-layers // group.size)
        self._state = 12 if recipe.muon_lr is None else 8  # for an element of a matrix
        self.rows = -(-recipe.rows // group.size)  # this process's share of a step
        self.model = 4 * (self._common + layers * self._layer)
        self.checkpoint = 12 * self._common + self._state * layers * self._layer

    def one_pass(self, fit: Fit) -> bool:
        return fit.rows == self.rows and self.group.size == 1

    def on_device(self, fit: Fit) -> float:
        model, ops, size = self.recipe.model, self.ops, self.ops.dtype.itemsize
        gradient = size if self.one_pass(fit) and ops.narrow_gradients else 4
        largest = model.width * max(3 * model.width, model.mlp_width)
        state = 12 * self._common + self._state * (2 * largest if fit.offload else self._own * self._layer)
        if size == 4:  # masters on the device are their own working copies
            state -= 4 * (self._common + (not fit.offload) * self._own * self._layer)
        buffers = (size + gradient + 2 * self.fp8) * self.model / 4 + state

        tokens = fit.rows * model.context
        block = (8 * model.width + 2 * model.mlp_width) * size  # for a token
        if isinstance(ops, TwinOps):
            block += 2 * model.width * size + 10 * model.heads * model.context * any(model.dropout_rates)
        kept = model.layers * (2 * model.width * size if fit.recompute else block)
        logits = min(tokens * model.padded_vocabulary * size, 1.6 * _GIB)
        if isinstance(ops, TwinOps):
            logits = 14 * min(tokens * model.padded_vocabulary, 2**26)
        passing = tokens * (kept + (4 if fit.recompute else 2) * block) + logits
        muon = 0 if self.recipe.muon_lr is None else 5 * (1 if fit.offload else self._own) * largest * size
        tuning = 8 * model.padded_vocabulary * model.width + logits
        return buffers + 1.1 * max(passing + muon, tuning) + _OUTSIDE

    def on_host(self, fit: Fit) -> float:
        """For all processes on the first machine."""
        each = fit.offload * self._state * self._own * self._layer + (
            0 if self.ops.context.on_gpu else self.on_device(fit)
        )
        return self.group.on_machine * each + self.model + (12 * self._common if fit.save_in_place else self.checkpoint)

    def _candidates(self, options: Options, earlier: Fit | None) -> Iterator[Fit]:
        """The best first: a smaller pass before recomputing, and that before offloading."""
        context, on_gpu = self.recipe.model.context, self.ops.context.on_gpu
        most = max((32768 if on_gpu else 4096) // context, 1)  # beyond these sizes a pass gets no faster
        # Passes are made as equal as they can be.
        sizes = list(dict.fromkeys(-(-self.rows // -(-self.rows // rows)) for rows in range(most, 0, -1)))
        if options.micro_batch_tokens:
            sizes = [min(options.micro_batch_tokens // context, self.rows)]
        if not sizes[0]:
            raise UserError(
                f"--micro-batch-tokens {options.micro_batch_tokens} is less than one window of {context} tokens. "
                "Raise it, or lower --context."
            )
        if sizes[0] * context > MAX_PASS_TOKENS:
            raise UserError(
                f"A pass takes at most {MAX_PASS_TOKENS:,} tokens. Lower --micro-batch-tokens or --context."
            )
        offloads = [False, True][: 1 + on_gpu] if options.offload is None else [options.offload]
        recomputes = [False, True] if options.recompute is None else [options.recompute]
        if earlier and earlier.offload in offloads and not options.micro_batch_tokens:  # for the same bits
            yield from (Fit(earlier.rows, recompute, earlier.offload) for recompute in recomputes)
        yield from (Fit(rows, recompute, offload) for offload, recompute, rows in product(offloads, recomputes, sizes))

    def fit(self, options: Options, earlier: Fit | None = None) -> Fit:
        if self.recipe.batch_tokens > MAX_BATCH_TOKENS:
            raise UserError(f"A step takes at most {MAX_BATCH_TOKENS:,} tokens. Lower --batch-tokens or --context.")
        device, on_gpu = self.ops.context.device, self.ops.context.on_gpu
        rooms = self.group.from_all([available_memory(find_device("cpu")), available_memory(device)])
        host, room = min(each[0] for each in rooms), min(each[1] for each in rooms) if on_gpu else math.inf
        fits = list(self._candidates(options, earlier))
        for fit in fits:
            can_wait = (fit.offload or not on_gpu) and self.group.size == 1
            for each in [fit, replace(fit, save_in_place=True)][: 1 + can_wait]:
                if self.on_device(each) <= room and self.on_host(each) <= host:
                    return each
        given = {"--micro-batch-tokens": options.micro_batch_tokens, "--no-recompute": options.recompute is False}
        given["--no-offload"] = options.offload is False
        fixes = [f"leave out {name}" for name, value in given.items() if value] + ["use a smaller model or --context"]
        if fitting := [fit for fit in fits if self.on_device(fit) <= room]:
            needed, place, room = min(map(self.on_host, fitting)), "the host", host
        else:
            needed, place = min(map(self.on_device, fits)), str(device)
            fixes.append("add GPUs with torchrun")
        raise UserError(
            f"This run needs about {needed / _GIB:,.1f} GiB of memory, and {place} has {room / _GIB:,.1f}. "
            f"To fit it, {', or '.join(fixes)}."
        )
