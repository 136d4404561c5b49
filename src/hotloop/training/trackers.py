"""TensorBoard and Weights & Biases. Each is imported only if it is asked for."""

import importlib
from dataclasses import asdict
from pathlib import Path
from typing import Any, Self

from hotloop.errors import UserError
from hotloop.training.options import Options
from hotloop.training.parallel import Group
from hotloop.training.recipe import Recipe

# By option and extra. Not `wandb` itself: that is also the name of the folder that it leaves behind.
_MODULES = {"tensorboard": "torch.utils.tensorboard", "wandb": "wandb.errors"}


def check_installed(options: Options) -> None:
    for name, module in _MODULES.items():
        try:
            if getattr(options, name):
                importlib.import_module(module)
        except ImportError as error:
            raise UserError(
                f"--{name} needs a package that cannot be imported ({error}). Run: pip install {name}"
            ) from error


class Trackers:
    """Those that the options ask for, as one listener. Only rank 0 starts them."""

    def __init__(self, options: Options, folder: Path, group: Group) -> None:
        self._options, self._folder, self._group = options, folder, group
        self._tensorboard: Any = None
        self._wandb: Any = None
        self._wandb_from = 0  # it refuses steps before this, with a warning each

    def __enter__(self) -> Self:
        return self

    def __exit__(self, failure: object, *_: object) -> None:
        if failure:
            self._close(1)
        else:  # the other processes must not leave while it uploads
            self._group.by_first(lambda: self._close(0))

    def start(self, recipe: Recipe, wandb_id: str | None) -> str | None:
        """`wandb_id` names the run at W&B that this one continues. Returns the one to give next time."""
        return self._group.by_first(lambda: self._start_wandb(recipe, wandb_id)) if self._options.wandb else wandb_id

    def _start_wandb(self, recipe: Recipe, wandb_id: str | None) -> str:
        import wandb

        try:
            self._wandb = wandb.init(
                project=self._options.wandb,
                id=wandb_id,
                resume="allow" if wandb_id else None,
                name=self._folder.resolve().name,
                reinit="create_new",  # beside any run of the caller's own
            )
        except wandb.Error as error:
            cause = str(error).partition("\n")[0]
            raise UserError(
                f"Weights & Biases did not start: {cause}\nRun `wandb login`, or set WANDB_MODE=offline."
            ) from error
        self._wandb.config.update(asdict(recipe), allow_val_change=True)  # a run may have been extended
        self._wandb_from = self._wandb.step
        return str(self._wandb.id)

    def __call__(self, metrics: dict[str, Any]) -> None:
        """A run that was killed makes some steps again. TensorBoard drops the first figures, and W&B keeps them."""
        step = metrics.pop("step")
        if self._options.tensorboard:
            if not self._tensorboard:  # only now is the folder there
                from torch.utils.tensorboard import SummaryWriter

                self._tensorboard = SummaryWriter(self._folder / "tensorboard", purge_step=step, flush_secs=10)
            for name, value in metrics.items():
                self._tensorboard.add_scalar(name, value, step)
        if self._wandb and step >= self._wandb_from:
            self._wandb.log(metrics, step=step, commit=True)

    def _close(self, status: int) -> None:
        if self._tensorboard:
            self._tensorboard.close()
        if self._wandb:
            self._wandb.finish(exit_code=status)
