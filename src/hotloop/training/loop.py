"""The training loop."""

import logging
import math
import time
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from hotloop.data.batches import validation_batches
from hotloop.errors import UserError
from hotloop.training.folder import Kept, Papers, RunFolder
from hotloop.training.interrupts import interrupts_deferred
from hotloop.training.listeners import Listeners
from hotloop.training.options import Options
from hotloop.training.progress import Progress
from hotloop.training.recipe import Data, Recipe
from hotloop.training.resume import Standing
from hotloop.training.samples import sample
from hotloop.training.saving import Saver
from hotloop.training.step import Outcome, Step

_MOST_SKIPPED_IN_A_ROW = 20
_SPIKE = 10  # times the recent gradient norm
_SECONDS_BETWEEN_SAMPLES = 60


def is_over(recipe: Recipe, standing: Standing, patience: int | None) -> bool:
    return standing.step >= recipe.steps or standing.since_best >= (patience or math.inf)


class _Queued(NamedTuple):
    tokens: int
    rate: float
    outcome: Outcome


@dataclass
class Loop:
    """The host runs one step ahead: it loads and queues step n + 1 before it reads the figures of step n.

    Every process runs it and comes to the same decisions. Only those that depend on a clock or a signal need agreeing.
    """

    recipe: Recipe
    data: Data
    options: Options
    step: Step
    folder: RunFolder
    saver: Saver
    progress: Progress
    listeners: Listeners
    standing: Standing
    kept: Kept

    def __post_init__(self) -> None:
        self._group, self._resumed_at = self.step.optimizer.group, self.standing.step
        self._began, self._sampled_at = time.perf_counter() - self.standing.seconds, -math.inf

    def run(self, papers: Papers) -> Kept | None:
        """Returns which weights the folder holds in the end, or None if a signal cut the run short."""
        recipe, standing, every = self.recipe, self.standing, self.options.save_every
        first, queued = standing.step + 1, None
        last = standing.step if is_over(recipe, standing, self.options.patience) else recipe.steps
        begin = partial(self.folder.begin, papers, standing.step)
        with interrupts_deferred() as interrupted:
            if first > last:  # a finished run, whose weights were lost
                self._group.by_first(begin)
            for number in range(first, last + 1):
                batch, factor = recipe.batch(self.data.training, number), recipe.rate_factor(number)
                outcome = self.step.train(batch, recipe.lr * factor, (recipe.muon_lr or 0) * factor)
                earlier, queued = queued, _Queued(batch.tokens, recipe.lr * factor, outcome)
                if number == first:
                    outcome.read()
                    self._group.by_first(begin)
                if earlier:
                    self._record(earlier, validate=False)
                stopping, saving = self._group.any(
                    interrupted.is_set() or self.listeners.ask_to_stop,
                    not number % every if every else self.saver.is_due,
                )
                validate = self.data.validation is not None and (not number % recipe.val_every or number == last)
                pause = stopping or saving or validate or number in (first, last)
                if pause or not self.step.ops.context.on_gpu:  # no later step is queued, so the weights are this one's
                    self._record(queued, validate)
                    queued, (stopping,) = None, self._group.any(stopping or self.listeners.ask_to_stop)
                if stopping:
                    self.progress.note("Saving a checkpoint before stopping.")
                if stopping or is_over(recipe, standing, self.options.patience):
                    break
                if saving and not standing.skipped_in_a_row:
                    self._save()
            over, saved = is_over(recipe, standing, self.options.patience), self._save(last=True)
            self._group.by_first(self.folder.wait)  # torchrun ends all processes as soon as one ends
            (signalled,) = self._group.any(interrupted.is_set())
        if not over:
            what = "The same command resumes the run" if saved else "It has diverged, so nothing more was saved"
            self.progress.note(f"Stopped at step {standing.step:,}. {what}.", logging.WARNING)
            if signalled:
                return None
        if not self.kept.step:
            raise UserError(
                f"Training diverged before any weights could be saved. Lower {recipe.rate_flags}, with a new --out."
            )
        return self.kept

    def _record(self, queued: _Queued, validate: bool) -> None:
        standing, (loss, norm) = self.standing, queued.outcome.read()
        standing.step, standing.tokens, standing.loss = standing.step + 1, standing.tokens + queued.tokens, loss
        standing.seconds = round(time.perf_counter() - self._began, 6)
        line = {"step": standing.step, "loss": loss, "lr": queued.rate, "grad_norm": norm}
        line |= {"tokens": standing.tokens, "seconds": standing.seconds}
        skipped = None
        if queued.outcome.overflowed:
            skipped = "a value outgrew its FP8 scale"
        elif not math.isfinite(norm):
            scaled = self.step.optimizer.loss_scale is not None
            skipped = "its gradient is not finite" + "; fp16's loss scale is halved" * scaled
        if skipped:
            line["skipped"] = True
        if validate:
            line["val_loss"] = self._validate()
        if not self._group.rank:
            self.folder.log(line)
            self.listeners.tell(line)
        self.progress.show(line)
        self._watch(norm, skipped)
        if validate:
            self._show_sample()

    def _validate(self) -> float:
        assert self.data.validation is not None
        standing, context = self.standing, self.recipe.model.context
        loss = self.step.evaluate(
            validation_batches(self.data.validation, context, self.step.micro_batch_tokens // context)
        )
        standing.since_best += 1
        if _beats(loss, standing.best_loss):
            standing.best_loss, standing.since_best = loss, 0
        if _beats(loss, self.kept.val_loss):  # which may be from later steps, if those are being made again
            self._keep(Kept(standing.step, loss), is_over(self.recipe, standing, self.options.patience))
        return loss

    def _keep(self, kept: Kept, last: bool) -> None:
        self.kept = kept
        self.saver.keep_weights(kept, last)

    def _save(self, last: bool = False) -> bool:
        """Makes a checkpoint, unless the run has diverged."""
        healthy = math.isfinite(self.standing.loss or 0) and self.step.parameters().are_finite()
        if self._group.any(not healthy)[0]:
            return False
        if self.kept.val_loss is None and (last or self.data.validation is None):
            self._keep(Kept(self.standing.step), last)
        if self.standing.step > self._resumed_at:
            self.saver.checkpoint(self.standing, last)
        return True

    def _show_sample(self) -> None:
        over = is_over(self.recipe, self.standing, self.options.patience)
        due = over or time.perf_counter() - self._sampled_at >= _SECONDS_BETWEEN_SAMPLES
        if due and self.data.prompts and self.progress.is_heard:
            self.progress.note(sample(self.step.parameters(), self.data.tokenizer, self.data.prompts[0]))
            self._sampled_at = time.perf_counter()

    def _watch(self, norm: float, skipped: str | None) -> None:
        standing = self.standing
        if not skipped:
            usual = standing.usual_norm or math.inf
            if norm > _SPIKE * usual:
                self.progress.note(f"step {standing.step}: the gradient norm jumped to {norm:.3g}", logging.WARNING)
            standing.skipped_in_a_row, standing.usual_norm = 0, 0.9 * min(usual, _SPIKE * norm) + 0.1 * norm
            return
        self.progress.note(f"step {standing.step}: skipped, because {skipped}", logging.WARNING)
        standing.skipped += 1
        standing.skipped_in_a_row += 1
        if standing.skipped_in_a_row >= _MOST_SKIPPED_IN_A_ROW:
            raise UserError(
                f"Training diverged: {standing.skipped_in_a_row} steps in a row were skipped. "
                f"Lower {self.recipe.rate_flags}, with a new --out."
            )


def _beats(loss: float, best: float | None) -> bool:
    return loss < (math.inf if best is None else best)
