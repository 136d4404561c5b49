"""Whether a command continues the run that is in its folder, and with which recipe."""

import hashlib
import json
import os
from dataclasses import dataclass, fields, replace

from hotloop.errors import UserError
from hotloop.model.config import ModelConfig
from hotloop.ops.protocol import Ops
from hotloop.options import flag
from hotloop.training.checkpoints import Record
from hotloop.training.folder import RunFolder
from hotloop.training.options import Options
from hotloop.training.recipe import Data, Recipe

_BY_CONTENTS = ("from_", "val", "tokenizer")  # options that name files, which may move
_FREE = {  # those that may change when a run is resumed
    *(*_BY_CONTENTS, "steps", "epochs", "micro_batch_tokens", "save_every", "patience"),
    *(option.name for option in fields(Options) if option.metadata["group"] in ("device", "reports")),
}


@dataclass
class Standing:
    """How far a run has come: all that the loop carries from one step to the next."""

    step: int = 0
    tokens: int = 0
    seconds: float = 0.0
    loss: float | None = None
    best_loss: float | None = None  # in validation
    since_best: int = 0  # validations
    skipped: int = 0
    skipped_in_a_row: int = 0
    usual_norm: float | None = None


def identity(options: Options, data: Data) -> Record:
    """What makes two commands the same run. An option that was left to hotloop stays as it was first chosen."""
    given = {flag(name): value for name, value in options.given().items() if name not in _FREE}
    sampled = (x[:1].double().numpy().tobytes() for _, x in sorted((data.weights or {}).items()))  # a row of each
    contents = {
        "model of --from": hashlib.sha256(b"".join(sampled)).hexdigest(),
        "tokenizer": hashlib.sha256(json.dumps(sorted(data.tokenizer.vocabulary().items())).encode()).hexdigest(),
        "training data": data.training.fingerprint(),
        "validation data": data.validation.fingerprint() if data.validation else None,
    }
    return dict(json.loads(json.dumps({"options": given, "contents": contents}, default=os.fspath)))


def conduct(identity: Record, options: Options, ops: Ops) -> Record:
    """What the processes of a run must have in common, or they would take different turns."""
    given = {flag(x.name): getattr(options, x.name) for x in fields(options) if x.name not in (*_BY_CONTENTS, "device")}
    return {"precision": str(ops.dtype), "backend": ops.name, **given, **identity["contents"]}


def check_alike(conducts: list[Record]) -> None:
    for name, value in conducts[0].items():
        if any(other[name] != value for other in conducts):
            raise UserError(f"The processes of this run differ in their {name}. Give every machine the same.")


def find_checkpoint(folder: RunFolder, earlier: Record, now: Record) -> Record | None:
    """`earlier` is the folder's record, and `now` the command's identity. None means from the start."""
    before, fix = earlier["identity"], "Repeat its command to resume it, or choose another --out."
    for name in before["options"] | now["options"]:
        if before["options"].get(name) != now["options"].get(name):
            then, here = (
                f"{name} {x['options'][name]}" if name in x["options"] else f"no {name}" for x in (before, now)
            )
            raise UserError(f"{folder.path} holds a run with {then}, and this command has {here}. {fix}")
    for name, digest in before["contents"].items():
        if now["contents"][name] != digest:
            raise UserError(
                f"The {name} differs from that of the run in {folder.path}. Restore it, or choose another --out."
            )
    record = folder.checkpoints.latest
    if record is None and (earlier["checkpointed"] or folder.checkpoints.present()):
        raise UserError(
            f"{folder.path} has no whole checkpoint left, and starting again would overwrite its run. "
            f"Restore one, or go on from its weights with --from {folder.path} and another --out."
        )
    return record


def continued(record: Record, fresh: Recipe, options: Options) -> Recipe:
    """The checkpoint's recipe, with the command's length if that has changed."""
    recipe = Recipe(**record["recipe"] | {"model": ModelConfig(**record["recipe"]["model"])})
    if record["length"] == [options.steps, options.epochs]:
        return recipe
    done = record["standing"]["step"]
    used = min(done * recipe.rows - recipe.lag, recipe.windows)
    windows = used + (options.steps - done) * recipe.rows if options.steps else fresh.windows
    if windows < used:
        raise UserError(
            f"The run in this folder is already at step {done:,}. Raise --steps or --epochs, or choose another --out."
        )
    return replace(
        recipe, steps=done + -(-(windows - used) // recipe.rows), windows=windows, lag=done * recipe.rows - used
    )
