"""Moving a run's state between its processes and its folder. All processes call this; only rank 0 has the folder."""

import time
from dataclasses import asdict

import torch

from hotloop.model.layout import Buffer
from hotloop.runtime.context import Context
from hotloop.runtime.transfer import host_zeros
from hotloop.training.checkpoints import Checkpoints, Record
from hotloop.training.folder import Kept, RunFolder
from hotloop.training.memory import Fit
from hotloop.training.optimizer import Optimizer
from hotloop.training.resume import Standing
from hotloop.training.step import Step

SECONDS_BETWEEN_CHECKPOINTS = 300
_MOST_TIME_SAVING = 0.01  # of a run's. Where saving is slow, checkpoints come less often


def _scalars(optimizer: Optimizer) -> dict[str, torch.Tensor]:
    return optimizer.scalars | {"random": optimizer.parameters.ops.context.random}


def restore_plan(context: Context, record: Record, rank: int) -> None:
    """Before the step is prepared. Other candidates would round differently."""
    device, plan = record["plans"][rank % len(record["plans"])]
    if device == context.facts.name:
        context.plan |= plan


def restore(step: Step, checkpoints: Checkpoints) -> None:
    """Straight from the mapped files into the buffers, so that resuming takes no more of the device's memory."""
    optimizer = step.optimizer
    group = optimizer.group
    for name, buffer in optimizer.buffers.items():
        group.deal(None if group.rank else checkpoints.tensors(name), buffer)
    optimizer.parameters.centre()  # for a checkpoint in fp32, which has no centre
    saved = group.by_first(lambda: {name: x.tolist() for name, x in checkpoints.tensors("scalars").items()})
    for name, x in _scalars(optimizer).items():
        if name in saved:  # a run may go on in another precision, which has others
            x.copy_(torch.tensor(saved[name], dtype=x.dtype))
    step.scales_known |= "scales" in saved
    optimizer.publish()


class Saver:
    """Copies state to the host, which takes about as long as a step, and leaves the writing to the folder's threads."""

    def __init__(self, step: Step, folder: RunFolder, fit: Fit, record: Record) -> None:
        """`record` goes into every checkpoint."""
        self._step, self._folder, self._fit, self._record = step, folder, fit, record
        self._group, self._context = step.optimizer.group, step.ops.context
        self._copies: dict[str, Buffer] = {}
        self._due_at = time.monotonic() + SECONDS_BETWEEN_CHECKPOINTS

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def _copy(self, name: str, shard: Buffer, last: bool, whole: bool = True) -> dict[str, torch.Tensor]:
        """Nothing changes after the `last` step, so state on the host needs no copy. From a GPU, pinning still pays."""
        if last and self._group.size == 1 and shard.matrices.is_cpu and name not in self._copies:
            if self._context.on_gpu:  # the folder's threads read on another stream
                torch.cuda.synchronize(self._context.device)
            return shard.named()
        layout = shard.layout
        if not self._group.rank and name not in self._copies:
            layers = range(layout.config.layers if whole else 0)
            shapes = (layout.common.size,), (len(layers), layout.layer.size)
            common, matrices = (host_zeros(shape, shard.common.dtype, self._context.on_gpu) for shape in shapes)
            self._copies[name] = Buffer(layout, common, matrices, layers)
        self._group.collect(shard, self._copies.get(name), matrices=whole)
        return {} if self._group.rank else self._copies[name].named()

    def keep_weights(self, kept: Kept, last: bool) -> None:
        """Makes the present weights the folder's model."""
        self._group.by_first(self._folder.release_weights)
        weights = self._copy("weights", self._step.parameters().master, last)
        if not self._group.rank:
            self._folder.keep(weights, kept, now=last)

    def checkpoint(self, standing: Standing, last: bool) -> None:
        began, optimizer, in_place = time.monotonic(), self._step.optimizer, self._fit.save_in_place
        self._group.by_first(self._folder.release_state)
        self._step.parameters()
        files = {"scalars": {name: x.to("cpu", copy=True) for name, x in _scalars(optimizer).items()}}
        for name, buffer in optimizer.buffers.items():
            has_matrices = not (optimizer.muon and buffer is optimizer.variance)
            copied = self._copy(name, buffer, last, has_matrices and not in_place)
            files[name] = (buffer.named() if in_place else {}) | copied
        plans = self._group.from_all([self._context.facts.name, self._context.plan])
        if not self._group.rank:
            record = self._record | {"standing": asdict(standing), "fit": asdict(self._fit), "plans": plans}
            self._folder.save(standing.step, record, files)
        self._folder.wait(block=in_place)
        self._due_at = began + max(SECONDS_BETWEEN_CHECKPOINTS, (time.monotonic() - began) / _MOST_TIME_SAVING)
