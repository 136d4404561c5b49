"""`hotloop.train`: from options to a step that is ready, fresh or resumed, and from the loop's end to a summary."""

import gc
import logging
import math
import os
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from typing import Any

from hotloop.data.sources import Paths, as_list
from hotloop.errors import UserError
from hotloop.notes import in_notebook, notes_shown_in_notebook
from hotloop.ops.choice import choose_ops, choose_precision
from hotloop.runtime.context import Context
from hotloop.training import resume
from hotloop.training.building import build_step
from hotloop.training.card import Card
from hotloop.training.config_file import config_text, with_config
from hotloop.training.describing import as_text, describe
from hotloop.training.folder import Kept, Papers, RunFolder
from hotloop.training.joining import joined
from hotloop.training.listeners import Callback, Listeners
from hotloop.training.loop import Loop, is_over
from hotloop.training.memory import Budget, Fit, device_failures
from hotloop.training.options import Options
from hotloop.training.parallel import Group
from hotloop.training.profile import profile
from hotloop.training.progress import Progress
from hotloop.training.recipe import resolve
from hotloop.training.saving import Saver, restore, restore_plan
from hotloop.training.step import Step
from hotloop.training.summary import Run, suitable_prompt
from hotloop.training.trackers import Trackers, check_installed

log = logging.getLogger("hotloop")


def train(
    data: Paths | None = None,
    *,
    out: str | os.PathLike[str] | None = None,
    config: str | os.PathLike[str] | None = None,
    callback: Callback | None = None,
    **options: Any,
) -> Run:
    """Trains a GPT-2 on `data` into the folder `out`, or resumes that. `options` are those of `hotloop train`.

    `config` is a TOML file that holds any of these. `callback` gets each step's line of metrics.jsonl as a dict. If it
    returns True or raises, the run stops with a checkpoint.
    """
    places = {name: value for name, value in {"data": data, "out": out}.items() if value is not None}
    keywords = with_config(config, places | options)
    missing = [name for key, name in {"data": "DATA", "out": "--out"}.items() if key not in keywords]
    paths = as_list(keywords.pop("data", []))
    if len(paths) == 1 and paths[0].lower().endswith(".toml") and "*" not in paths[0]:
        raise UserError(f"{paths[0]} looks like options. Give it with --config, or to train on it, name it .txt.")
    if missing:
        raise UserError(f"Give {' and '.join(missing)}, as in `hotloop train notes.txt --out run`, or in a --config.")
    path = Path(keywords.pop("out")).expanduser()
    if isinstance(keywords.get("val"), Iterator):  # as from Path.glob, which can be read only once
        keywords["val"] = as_list(keywords["val"])
    chosen = Options.of(keywords)
    if in_notebook():
        gc.collect()  # or what an earlier call left would count as memory in use
    with (
        notes_shown_in_notebook(),
        Listeners(callback) as listeners,
        device_failures(),
        _writing_to(path),
        RunFolder(path) as folder,
        joined(chosen) as (group, context),
    ):
        run = _Job(paths, chosen, group, context, folder).run(listeners)
    if run is None:
        raise KeyboardInterrupt  # from here, since a notebook keeps the traceback, and with it all that its frames hold
    return run


@contextmanager
def _writing_to(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {error.filename or path}: {error.strerror or error}. "
            "Check the path and the disk; the same command then resumes the run."
        ) from error


class _Job:
    """A command, checked against its data, the other processes and the run that is in its folder."""

    def __init__(self, paths: Paths, options: Options, group: Group, context: Context, folder: RunFolder) -> None:
        self.paths, self.options, self.group, self.context, self.folder = paths, options, group, context, folder
        group.by_first(lambda: check_installed(options))
        dtype, earlier = choose_precision(context.facts, options.precision), group.by_first(folder.inspect)
        with group.in_turn():
            recipe, self.data = resolve(paths, options)
        model, identity = recipe.model, resume.identity(options, self.data)
        self.ops = choose_ops(context, dtype, model.width, model.heads, options.backend, model.mlp_width)
        resume.check_alike(group.from_all(resume.conduct(identity, options, self.ops)))

        saved = group.by_first(lambda: resume.find_checkpoint(folder, earlier, identity) if earlier else None)
        self.checkpoint, self.wandb_id = saved, earlier["wandb_id"] if earlier else None
        self.standing = resume.Standing(**saved["standing"]) if saved else resume.Standing()
        self.recipe = resume.continued(saved, recipe, options) if saved else recipe
        self.record = {"identity": identity, "recipe": asdict(self.recipe), "length": [options.steps, options.epochs]}
        self.kept = Kept(*group.by_first(lambda: folder.kept))
        if self.kept.step > self.recipe.steps:
            raise UserError(f"{folder.path} holds the weights of step {self.kept.step:,}. Raise --steps or --epochs.")

    def run(self, listeners: Listeners) -> Run | None:
        """None if a signal stopped it."""
        recipe, data, options, folder, standing = self.recipe, self.data, self.options, self.folder, self.standing
        if is_over(recipe, standing, options.patience) and self.kept.step:
            spent = standing.since_best >= (options.patience or math.inf)
            limits = ["--steps or --epochs"] * (standing.step >= recipe.steps) + ["--patience"] * spent
            log.info(f"The run in {folder.path} is complete. To extend it, raise {', and '.join(limits)}.")
            return self._summary(self.kept)
        step, fit, facts = self._prepare()
        with Trackers(options, folder.path, self.group) as trackers:
            wandb_id = trackers.start(recipe, self.wandb_id)
            listeners.all.append(trackers)
            about = self.record | {"fit": asdict(fit), "plan": dict(self.context.plan), "wandb_id": wandb_id}
            card = Card(self.paths, options.from_, data.teaches_answers, facts, data.generate_options)
            papers = Papers(about, recipe.model, data.tokenizer, config_text(self.paths, options), card)
            with closing(Progress(recipe, self.context.facts, self.group, standing)) as progress:
                saver = Saver(step, folder, fit, self.record)
                loop = Loop(recipe, data, options, step, folder, saver, progress, listeners, standing, self.kept)
                kept = loop.run(papers)
        if kept is None:
            return None
        return self._summary(kept, profile(step, recipe.batch(data.training, 1)) if options.profile else None)

    def _prepare(self) -> tuple[Step, Fit, dict[str, str]]:
        """The step, fresh or resumed; how it was fitted into memory; and the run in words."""
        recipe, group, saved, weights = self.recipe, self.group, self.checkpoint, self.data.weights
        budget = Budget(recipe, self.ops, group, self.options.precision == "fp8")
        before = Fit(**saved["fit"]) if saved and len(saved["plans"]) == group.size else None
        fit, steps = budget.fit(self.options, before), recipe.steps - self.standing.step
        group.by_first(lambda: self.folder.check_room(budget.model, budget.checkpoint, steps))
        facts = describe(budget, fit, self.data)
        log.info(as_text(facts))
        if saved:
            exact = before and before.rows == fit.rows
            log.info(f"Resuming after step {self.standing.step:,}{'' if exact else ', in passes of another size'}.")
            restore_plan(self.context, saved, group.rank)
            step = build_step(budget, fit)
            restore(step, self.folder.checkpoints)
        else:
            step = build_step(budget, fit, lambda new: new.load(weights) if weights else new.initialise(recipe.seed))
        return step, fit, facts

    def _summary(self, kept: Kept, table: str | None = None) -> Run:
        recipe, standing = self.recipe, self.standing
        assert standing.loss is not None
        impatient = is_over(recipe, standing, self.options.patience)
        return Run(
            self.folder.path,
            recipe,
            *(standing.step, standing.tokens, standing.seconds, standing.loss, *kept, standing.skipped),
            stopped_by=None if standing.step >= recipe.steps else "patience" if impatient else "callback",
            rank=self.group.rank,
            profile=table,
            prompt=suitable_prompt(self.data, recipe.model.context),
        )
