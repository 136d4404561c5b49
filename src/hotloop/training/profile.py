"""`--profile`: where a step's time goes, each part beside its floor.

A floor is the part's arithmetic at the rate of a large matrix product, or its bytes at the rate of a large copy. Both
rates are measured on the spot.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from itertools import chain, pairwise
from typing import Any, cast

import torch

from hotloop.data.batches import Batch
from hotloop.ops.protocol import Ops
from hotloop.runtime.context import Context
from hotloop.runtime.fp8 import FORWARD
from hotloop.training.muon import flops_per_step
from hotloop.training.optimizer import Optimizer
from hotloop.training.step import Step

_PARTS = {
    "Block products, forward": ("linear", "linear_add", "linear_gelu"),
    "Block products, backward": ("linear_backward", "linear_backward_gelu"),
    "Head and loss": ("head_loss_backward",),
    "Attention, forward": ("pack", "attention"),
    "Attention, backward": ("attention_backward",),
    "Norms, forward": ("add_norm",),
    "Norms, backward": ("add_norm_backward",),
    "Embeddings": ("index", "embed", "embed_backward"),
    "Clipping and update": ("squares", "adamw", "nesterov", "descend"),
    "Muon's products": ("batched_matmul", "quadratic"),
}
_PART_OF = {op: part for part, names in _PARTS.items() for op in names}


class _Moment:
    """A point in the device's work. Inside a graph, every replay sets it anew."""

    def __init__(self, context: Context) -> None:
        self._time = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True, external=True) if context.on_gpu else None
        if self._event:
            self._event.record()

    def seconds_to(self, later: "_Moment") -> float:
        if self._event and later._event:
            later._event.synchronize()
            return float(self._event.elapsed_time(later._event)) / 1000
        return later._time - self._time


class _Timed:
    """Stands in for the ops, and marks the end of each. The side stream is waited for, so that parts do not overlap."""

    def __init__(self, ops: Ops) -> None:
        self._ops = ops
        self._marking: list[tuple[str, _Moment]] = []
        self.passes: list[list[tuple[str, _Moment]]] = []  # the marks of each that has run, until this is cleared

    def __getattr__(self, name: str) -> Any:
        return partial(self._call, name) if name in _PART_OF else getattr(self._ops, name)

    def _call(self, name: str, *arguments: Any) -> Any:
        result = getattr(self._ops, name)(*arguments)
        context = self._ops.context
        if not (context.on_gpu and torch.cuda.current_stream() == context.side_stream):  # the next op waits for those
            context.join()
            self._marking.append((_PART_OF[name], _Moment(context)))
        return result

    def prepare(self, *works: Callable[[], None]) -> list[Callable[[], None]]:
        """The last work is validation's, which is not run."""
        marks: dict[int, list[tuple[str, _Moment]]] = {}

        def marked(index: int) -> None:
            self._marking = [("", _Moment(self._ops.context))]
            works[index]()
            marks[index] = list(self._marking)

        def noted(index: int) -> None:
            runs[index]()
            self.passes.append(marks[index])

        runs = self._ops.prepare(*(partial(marked, index) for index in range(len(works) - 1)))
        return [*(partial(noted, index) for index in range(len(runs))), works[-1]]


def _seconds(context: Context, work: Callable[[], object]) -> float:
    """For one call, once the device has been busy with it for long enough to settle at its power limit."""
    began = time.perf_counter()
    while True:
        start = _Moment(context)
        for _ in range(4):
            work()
        seconds = start.seconds_to(_Moment(context)) / 4
        if time.perf_counter() - began > 0.5:
            return seconds


def _ceilings(ops: Ops, fp8: bool) -> tuple[float, float, float]:
    """FLOP/s in the activations' type and in the block products', and bytes/s."""
    context = ops.context
    size = 8192 if context.on_gpu else 1024
    a, b = torch.randn(2, size, size, dtype=ops.dtype, device=context.device)
    plain = products = 2 * size**3 / _seconds(context, lambda: a @ b.T)
    if fp8 and context.on_gpu:
        one, x, y = torch.ones((), device=context.device), a.to(FORWARD), b.to(FORWARD)
        multiply = partial(torch._scaled_mm, x, y.T, one, one, out_dtype=ops.dtype, use_fast_accum=True)
        products = 2 * size**3 / _seconds(context, multiply)
    source, target = torch.ones(2, 1 << 26, device=context.device)
    return plain, products, 2 * source.nbytes / _seconds(context, lambda: target.copy_(source))


def _floors(optimizer: Optimizer, tokens: int, flops: float, product_flops: float, bandwidth: float) -> list[float]:
    """Seconds, in the order of `_PARTS`."""
    p, muon = optimizer.parameters, optimizer.muon is not None
    layers, width = p.config.layers, p.config.width
    matrices = layers * width * (4 * width + 2 * p.config.mlp_width)
    attention = 2 * tokens * layers * p.config.context * width / flops
    one_pass = tokens * width * p.ops.dtype.itemsize / bandwidth
    return [
        2 * tokens * matrices / product_flops,
        4 * tokens * matrices / product_flops,
        6 * tokens * p.config.vocabulary * width / product_flops,
        attention,
        2.5 * attention,
        (2 * layers + 1) * 2 * one_pass,
        (2 * layers + 1) * 4 * one_pass,
        4 * one_pass,
        (26 + 2 * p.gradient.common.itemsize) * (p.master.common.numel() + p.master.matrices.numel()) / bandwidth,
        muon * flops_per_step(p.config) / flops,
    ]


def profile(step: Step, batch: Batch) -> str:
    """Repeats `step` on `batch` with all rates at 0. The weights stay as they are, but `step` is of no further use."""
    optimizer, ops, tokens = step.optimizer, step.ops, step.share
    ops.context.drop_graphs()  # there may be room for only one step's activations
    timed = _Timed(ops)
    optimizer.parameters.ops = cast(Ops, timed)
    try:
        marked = Step(optimizer, tokens, step.micro_batch_tokens, recompute=step.recompute)
        marked.scales_known, began = True, time.perf_counter()
        while optimizer.group.any(time.perf_counter() - began < 1)[0]:
            timed.passes.clear()
            marked.train(batch, 0.0).read()
    finally:
        optimizer.parameters.ops = ops
    spent: dict[str, float] = defaultdict(float)
    for (_, start), (part, end) in chain.from_iterable(map(pairwise, timed.passes)):
        spent[part] += start.seconds_to(end)

    ceilings = _ceilings(ops, optimizer.parameters.scales is not None)
    rows = [
        (part, spent[part], floor) for part, floor in zip(_PARTS, _floors(optimizer, tokens, *ceilings), strict=True)
    ]
    total = sum(spent.values())
    rows = [*(row for row in rows if row[2]), ("Step", total, sum(floor for *_, floor in rows))]
    lines = [f"{'Part':<26}{'ms':>9}{'share':>7}{'floor':>9}{'above':>9}"]
    for part, took, floor in rows:
        lines.append(f"{part:<26}{took * 1e3:9.2f}{took / total:7.0%}{floor * 1e3:9.2f}{(took - floor) * 1e3:9.2f}")
    lines.append(f"Floors are at {ceilings[1] / 1e12:,.2f} TFLOP/s for the products and {ceilings[2] / 1e9:,.0f} GB/s.")
    return "\n".join(lines)
