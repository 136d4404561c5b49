"""`hotloop.train`: from options to a step that is ready, fresh or resumed, and from the loop's end to a summary."""

import logging
import os
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from hotloop.data.sources import Paths
from hotloop.errors import UserError
from hotloop.ops.choice import choose_ops, choose_precision
from hotloop.runtime.context import Context
from hotloop.training import resume
from hotloop.training.building import build_step
from hotloop.training.checkpoints import Record
from hotloop.training.describing import as_text, describe
from hotloop.training.folder import Kept, RunFolder
from hotloop.training.joining import joined
from hotloop.training.loop import Loop, is_over
from hotloop.training.memory import Budget, Fit, device_failures
from hotloop.training.options import Options
from hotloop.training.parallel import Group
from hotloop.training.profile import profile
from hotloop.training.progress import Progress
from hotloop.training.recipe import Data, Recipe, resolve
from hotloop.training.saving import Saver, restore, restore_plan
from hotloop.training.step import Step

log = logging.getLogger("hotloop")


@dataclass(frozen=True)
class Run:
    """A finished run, with all that it did before it was resumed."""

    out: Path
    recipe: Recipe
    steps: int
    tokens: int
    seconds: float
    loss: float  # of the last step
    saved_step: int  # whose weights `out` holds
    val_loss: float | None  # of those weights
    skipped: int  # steps that made no update
    rank: int = 0  # of this process, under torchrun
    profile: str | None = None  # the table, if it was asked for

    def __str__(self) -> str:
        best = "" if self.val_loss is None else f", which have the best validation loss, {self.val_loss:.4f}"
        skipped = f" {self.skipped:,} of the steps were skipped." if self.skipped else ""
        early = " It stopped early, by --patience." if self.steps < self.recipe.steps else ""
        return (
            f"Trained {self.steps:,} steps ({self.tokens:,} tokens) in {self.seconds:.1f} s, "
            f"at {self.tokens / self.seconds:,.0f} tokens/s. The last loss was {self.loss:.4f}.{skipped}{early}\n"
            f"{self.out} holds the weights of step {self.saved_step:,}{best}."
        ) + (f"\n\n{self.profile}" if self.profile else "")


def train(data: Paths, *, out: str | os.PathLike[str], **options: Any) -> Run:
    """Trains a GPT-2 on `data` into the folder `out`, or resumes that. `options` are those of `hotloop train`."""
    chosen, path = Options.of(options), Path(out).expanduser()
    try:
        with device_failures(), RunFolder(path) as folder, joined(chosen) as (group, context):
            return _train(data, chosen, group, context, folder)
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename or path}: {error.strerror or error}. "
            "Check the path and the disk; the same command then resumes the run."
        ) from error


def _train(paths: Paths, options: Options, group: Group, context: Context, folder: RunFolder) -> Run:
    dtype, earlier = choose_precision(context.facts, options.precision), group.by_first(folder.inspect)
    with group.in_turn():
        recipe, data = resolve(paths, options)
    model, identity = recipe.model, resume.identity(options, data)
    ops = choose_ops(context, dtype, model.width, model.heads, options.backend, model.mlp_width)
    resume.check_alike(group.from_all(resume.conduct(identity, options, ops)))
    checkpoint = group.by_first(lambda: resume.find_checkpoint(folder, earlier, identity) if earlier else None)
    standing = resume.Standing(**checkpoint["standing"]) if checkpoint else resume.Standing()
    recipe = resume.continued(checkpoint, recipe, options) if checkpoint else recipe
    kept, table = Kept(*group.by_first(lambda: folder.kept)), None

    if kept.step > recipe.steps:
        raise UserError(f"{folder.path} holds the weights of step {kept.step:,}. Raise --steps or --epochs.")

    if is_over(recipe, standing, options.patience) and kept.step:
        log.info(f"The run in {folder.path} is complete. To extend it, raise --steps or --epochs.")
    else:
        record = {"identity": identity, "recipe": asdict(recipe), "length": [options.steps, options.epochs]}
        budget = Budget(recipe, ops, group, options.precision == "fp8")
        same_ranks = checkpoint and len(checkpoint["plans"]) == group.size
        fit = budget.fit(options, Fit(**checkpoint["fit"]) if checkpoint and same_ranks else None)
        group.by_first(lambda: folder.check_room(budget.model, budget.checkpoint, recipe.steps - standing.step))
        log.info(as_text(describe(budget, fit, data)))
        if checkpoint:
            exact = same_ranks and checkpoint["fit"]["rows"] == fit.rows
            log.info(f"Resuming after step {standing.step:,}{'' if exact else ', in passes of another size'}.")
        step = _first_step(budget, fit, data, folder, checkpoint)
        saver = Saver(step, folder, fit, record)
        about = record | {"fit": asdict(fit), "plan": dict(context.plan)}
        with closing(Progress(recipe, context.facts, group, standing)) as progress:
            kept = Loop(recipe, data, options, step, folder, saver, progress, standing, kept).run(about)
        table = profile(step, recipe.batch(data.training, 1)) if options.profile else None
    assert standing.loss is not None
    figures = (standing.step, standing.tokens, standing.seconds, standing.loss)
    return Run(folder.path, recipe, *figures, *kept, standing.skipped, group.rank, table)


def _first_step(budget: Budget, fit: Fit, data: Data, folder: RunFolder, checkpoint: Record | None) -> Step:
    if checkpoint:
        restore_plan(budget.ops.context, checkpoint, budget.group.rank)
        step = build_step(budget, fit)
        restore(step, folder.checkpoints)
        return step
    weights, seed = data.weights, budget.recipe.seed
    return build_step(budget, fit, lambda new: new.load(weights) if weights else new.initialise(seed))
