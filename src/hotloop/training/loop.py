"""The training loop."""

import logging
import math
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from hotloop.data.batches import validation_batches
from hotloop.data.sources import Paths
from hotloop.errors import DeviceError, UserError
from hotloop.model.parameters import Parameters, count_parameters
from hotloop.ops.choice import check_fp8, choose_ops, choose_precision
from hotloop.ops.protocol import SMALL_BATCH
from hotloop.runtime.context import Context
from hotloop.training.folder import RunFolder, check_usable
from hotloop.training.memory import micro_batch_rows
from hotloop.training.optimizer import Optimizer
from hotloop.training.options import Options
from hotloop.training.profile import profile
from hotloop.training.progress import Progress
from hotloop.training.recipe import Data, Recipe, resolve
from hotloop.training.step import Outcome, Step

log = logging.getLogger("hotloop")

_MOST_SKIPPED_IN_A_ROW = 20
_SPIKE = 10  # times the recent gradient norm


@dataclass(frozen=True)
class Run:
    """A finished run."""

    out: Path
    recipe: Recipe
    steps: int
    tokens: int
    seconds: float
    loss: float  # of the last step
    saved_step: int  # whose weights `out` holds
    val_loss: float | None  # of those weights
    skipped: int  # steps that made no update
    profile: str | None = None  # the table, if it was asked for

    def __str__(self) -> str:
        best = "" if self.val_loss is None else f", which have the best validation loss, {self.val_loss:.4f}"
        skipped = f" {self.skipped:,} of the steps were skipped." if self.skipped else ""
        return (
            f"Trained {self.steps:,} steps ({self.tokens:,} tokens) in {self.seconds:.1f} s, "
            f"at {self.tokens / self.seconds:,.0f} tokens/s. The last loss was {self.loss:.4f}.{skipped}\n"
            f"{self.out} holds the weights of step {self.saved_step:,}{best}."
        ) + (f"\n\n{self.profile}" if self.profile else "")


def train(data: Paths, *, out: str | os.PathLike[str], **options: Any) -> Run:
    """Trains a GPT-2 from scratch on `data`, into the folder `out`. `options` are those of `hotloop train`."""
    chosen, path = Options.of(options), Path(out).expanduser()
    try:
        check_usable(path)
        context = Context(chosen.device, seed=chosen.seed, checked=not chosen.graph)
        dtype = choose_precision(context.facts, chosen.precision)
        recipe, loaded = resolve(data, chosen)
        with context:
            step = _build_step(context, dtype, recipe, loaded, chosen)
            with (
                RunFolder(path, recipe, loaded.tokenizer) as folder,
                closing(Progress(recipe, context.facts)) as progress,
            ):
                run = _Loop(recipe, loaded, step, folder, progress).run()
            return replace(run, profile=profile(step, recipe.batch(loaded.training, 1))) if chosen.profile else run
    except torch.OutOfMemoryError as error:
        raise UserError("The GPU ran out of memory. Lower --micro-batch-tokens, or use a smaller model.") from error
    except torch.AcceleratorError as error:
        raise DeviceError(f"The GPU reported a fault. Run with --no-graph to learn in which op. {error}") from error
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename or path}: {error.strerror or error}. Check the path and the disk."
        ) from error


def _build_step(context: Context, dtype: torch.dtype, recipe: Recipe, data: Data, options: Options) -> Step:
    model = recipe.model
    ops = choose_ops(context, dtype, model.width, model.heads, options.backend)
    micro_batch_tokens = model.context * micro_batch_rows(recipe, ops, options.micro_batch_tokens)
    if fp8 := options.precision == "fp8":
        check_fp8(ops, model.width // model.heads, [micro_batch_tokens, recipe.batch_tokens])
    muon = recipe.muon_lr is not None
    rates = f"Muon at {recipe.muon_lr:.2g} and " if muon else ""
    held_out = f"{len(data.validation):,} for validation" if data.validation else "no validation"
    count = count_parameters(model)
    size = f"{count / 1e6:,.1f}M" if count >= 1e6 else f"{count:,}"
    log.info(
        f"Model: {size} parameters; {model.layers} layers, {model.heads} heads, "
        f"width {model.width}, context {model.context:,}, vocabulary {model.vocabulary:,}\n"
        f"Data: {len(data.training):,} tokens for training, {held_out}\n"
        f"Run: {recipe.steps:,} steps of {recipe.batch_tokens:,} tokens, {micro_batch_tokens:,} at a time, "
        f"with {rates}AdamW at {recipe.lr:.2g}\n"
        f"Device: {context.facts.name}, {'fp8' if fp8 else 'bf16' if dtype == torch.bfloat16 else 'fp32'}, {ops.name}"
    )
    parameters = Parameters(model, ops, fp8, one_pass=micro_batch_tokens == recipe.batch_tokens)
    parameters.initialise(recipe.seed)
    optimizer = Optimizer(parameters, recipe.weight_decay, recipe.clip, muon)
    defer = context.on_gpu and micro_batch_tokens <= SMALL_BATCH
    return Step(optimizer, recipe.batch_tokens, micro_batch_tokens, defer)


@contextmanager
def _interrupts_deferred() -> Iterator[threading.Event]:
    """The first Ctrl-C or SIGTERM only sets the event, so that the loop can stop between two steps."""
    asked = threading.Event()
    if threading.current_thread() is not threading.main_thread():
        yield asked
        return

    def restore() -> None:
        for number, handler in before.items():
            signal.signal(number, handler)

    def ask(*_: object) -> None:
        asked.set()
        restore()

    before = {number: signal.signal(number, ask) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield asked
    finally:
        restore()


class _Loop:
    """The host runs one step ahead: it loads and queues step n + 1 before it reads the figures of step n."""

    def __init__(self, recipe: Recipe, data: Data, step: Step, folder: RunFolder, progress: Progress) -> None:
        self.recipe, self.data, self.step, self.folder, self.progress = recipe, data, step, folder, progress
        self.began = time.perf_counter()
        self.last: dict[str, Any] = {"tokens": 0}
        self.saved_step, self.best_loss = 0, math.inf
        self.skipped, self.skipped_in_a_row, self.usual_norm = 0, 0, math.inf

    def run(self) -> Run:
        recipe = self.recipe
        queued: tuple[int, int, float, Outcome] | None = None
        with _interrupts_deferred() as interrupted:
            for number in range(1, recipe.steps + 1):
                batch, factor = recipe.batch(self.data.training, number), recipe.rate_factor(number)
                outcome = self.step.train(batch, recipe.lr * factor, (recipe.muon_lr or 0) * factor)
                earlier, queued = queued, (number, batch.count, recipe.lr * factor, outcome)
                if earlier:
                    self._record(*earlier, pause=False)
                stopping = interrupted.is_set()
                wanted = self.data.validation is not None or self.folder.write_is_due
                pause = stopping or number == recipe.steps or (wanted and number % recipe.val_every == 0)
                if pause or number == 1 or not self.step.ops.context.on_gpu:
                    self._record(*queued, pause=pause)
                    queued = None
                if stopping:
                    held = f"the weights of step {self.saved_step:,}" if self.saved_step else "no weights"
                    self.progress.note(f"Stopped at step {number:,}. {self.folder.path} holds {held}.", logging.WARNING)
                    raise KeyboardInterrupt
        if not self.saved_step:
            raise UserError(
                f"Training diverged before any weights could be saved. Lower {recipe.rate_flags}, with a new --out."
            )
        val_loss = self.best_loss if self.data.validation else None
        last = self.last
        return Run(
            self.folder.path,
            recipe,
            last["step"],
            last["tokens"],
            last["seconds"],
            last["loss"],
            self.saved_step,
            val_loss,
            self.skipped,
        )

    def _record(self, number: int, count: int, rate: float, outcome: Outcome, pause: bool) -> None:
        """Logs a step. With `pause`, no later step is queued, so this one's weights can be validated and saved."""
        loss, norm = outcome.read()
        self.last = {
            "step": number,
            "loss": loss,
            "lr": rate,
            "grad_norm": norm,
            "tokens": self.last["tokens"] + count,
            "seconds": round(time.perf_counter() - self.began, 6),
        }
        skipped = None
        if outcome.overflowed:
            skipped = "a value outgrew its FP8 scale"
        elif not math.isfinite(norm):
            skipped = "its gradient is not finite"
        if skipped:
            self.last["skipped"] = True
        if pause:
            self._validate_and_save(number, healthy=math.isfinite(norm))
        self.folder.log(self.last)
        self.progress.show(self.last)
        self._watch(number, norm, skipped)

    def _validate_and_save(self, number: int, healthy: bool) -> None:
        context, parameters = self.recipe.model.context, self.step.parameters()
        if self.data.validation:
            rows = self.step.micro_batch_tokens // context
            loss = self.last["val_loss"] = self.step.evaluate(validation_batches(self.data.validation, context, rows))
            if not loss < self.best_loss:
                return
            self.best_loss = loss
        elif not (healthy and parameters.master.sum().isfinite()):  # the update itself may have overflowed
            return
        self.saved_step = number
        plan = {"micro_batch_tokens": self.step.micro_batch_tokens, "plan": dict(self.step.ops.context.plan)}
        self.folder.keep(parameters, number, self.last.get("val_loss"), plan)

    def _watch(self, number: int, norm: float, skipped: str | None) -> None:
        if not skipped:
            if norm > _SPIKE * self.usual_norm:
                self.progress.note(f"step {number}: the gradient norm jumped to {norm:.3g}", logging.WARNING)
            self.skipped_in_a_row, self.usual_norm = 0, 0.9 * min(self.usual_norm, _SPIKE * norm) + 0.1 * norm
            return
        self.progress.note(f"step {number}: skipped, because {skipped}", logging.WARNING)
        self.skipped += 1
        self.skipped_in_a_row += 1
        if self.skipped_in_a_row == _MOST_SKIPPED_IN_A_ROW:
            raise UserError(
                f"Training diverged: {self.skipped_in_a_row} steps in a row were skipped. "
                f"Lower {self.recipe.rate_flags}, with a new --out."
            )
