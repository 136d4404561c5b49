"""From the user's options and data to a recipe. The defaults that depend on the model or the data are here."""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from hotloop.data.batches import Batch, training_batch, windows_per_epoch
from hotloop.data.corpus import Corpus
from hotloop.data.examples import Examples
from hotloop.data.loading import load_data
from hotloop.data.sources import Paths, find_splits
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig
from hotloop.model.layout import count_parameters
from hotloop.training.model_choice import choose_model, model_without_data
from hotloop.training.muon import flops_per_step
from hotloop.training.options import Options, Tuning

log = logging.getLogger("hotloop")

_MOST_HELD_OUT = 1 << 20  # tokens
_SAMPLES = 3
_AMPLE = 1 << 40  # windows: more than any default would use


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    training: Corpus | Examples
    validation: Corpus | Examples | None
    weights: Mapping[str, Tensor] | None = None  # to start from, by the names of `parameter_shapes`
    prompts: Sequence[list[int]] = ()  # whose continuations are shown as training goes

    @property
    def teaches_answers(self) -> bool:
        """Rather than to continue text."""
        return isinstance(self.training, Examples) and bool(self.training.template)

    @property
    def generate_options(self) -> tuple[str, ...]:
        """What `hotloop generate` needs to use the model as it is taught here."""
        return ("--raw",) if self.tokenizer.chat_template and not self.teaches_answers else ()


@dataclass(frozen=True)
class Recipe:
    """Everything that decides the result, up to rounding."""

    model: ModelConfig
    steps: int
    rows: int  # windows of `model.context` tokens in a step
    windows: int  # in the whole run. With --epochs, the last step may be short
    lr: float
    muon_lr: float | None  # None if AdamW updates the matrices too
    warmup_steps: int
    weight_decay: float
    clip: float
    val_every: int
    seed: int
    lag: int = 0  # windows that were missing from the short last steps of a run that was then extended

    @property
    def batch_tokens(self) -> int:
        return self.rows * self.model.context

    @property
    def rate_flags(self) -> str:
        return "--lr" if self.muon_lr is None else "--muon-lr and --lr"

    def batch(self, corpus: Corpus | Examples, step: int) -> Batch:
        """Steps count from 1."""
        return training_batch(corpus, self.model.context, self.rows, self.seed, step - 1, self.windows, self.lag)

    def rate_factor(self, step: int) -> float:
        """A linear rise over the warm-up, the peak until half-time, and a linear fall towards zero."""
        return min(step / max(self.warmup_steps, 1), 1.0, 2 * (self.steps + 1 - step) / self.steps)


def resolve(paths: Paths, options: Options) -> tuple[Recipe, Data]:
    files, val_files = find_splits(paths, options.val)
    model, tokenizer, weights = choose_model(files, val_files, options)
    tuning = weights is not None
    training, validation = load_data(files, tokenizer, model.context, options.fields, isolate=tuning), None
    template = training.template if isinstance(training, Examples) else None
    if template or not tuning:  # a new model must not be prompted in a format that it has never seen
        tokenizer = tokenizer.with_template(template)
    if val_files:
        validation = _load_validation(val_files, tokenizer, model.context, options)
    elif options.val is None:
        training, validation = _hold_out(training)
    recipe = _schedule(model, windows_per_epoch(training, model.context), options)

    if isinstance(training, Examples):
        _report("Rows", training)
        log.info(f"The first example, with the loss on what is between [[ and ]]:\n{training.preview(tokenizer)}")
    if val_files and isinstance(validation, Examples):
        _report("Validation rows", validation)
    prompts = _prompts(validation or training, model.context) if tuning or isinstance(training, Examples) else []
    return recipe, Data(tokenizer, training, validation, weights, prompts)


def resolve_without_data(options: Tuning) -> Recipe:
    """The recipe that `resolve` would give for ample text."""
    return _schedule(model_without_data(options), _AMPLE, options)


def _load_validation(files: list[Path], tokenizer: Tokenizer, context: int, options: Options) -> Corpus | Examples:
    try:
        validation = load_data(files, tokenizer, context, options.fields, isolate=options.from_ is not None)
    except UserError as error:
        raise UserError(f"In the validation data: {error}") from error
    if isinstance(validation, Corpus) and len(validation) < 2:
        raise UserError(f"The validation data has {len(validation)} tokens and needs 2. Add to it, or use --val none.")
    return validation


def _hold_out(data: Corpus | Examples) -> tuple[Corpus | Examples, Corpus | Examples | None]:
    """A twentieth, unless that is too little to choose the best weights by."""
    tokens = min(len(data) // 20, _MOST_HELD_OUT)
    if isinstance(data, Corpus):
        return data.split(len(data) - tokens) if tokens >= 100 else (data, None)
    return data.hold_out(-(-data.rows * tokens // len(data))) if data.rows >= 100 and tokens else (data, None)


def _report(label: str, examples: Examples) -> None:
    log.log(
        logging.WARNING if examples.counts.cut or examples.counts.skipped else logging.INFO,
        f"{label}: {examples.counts}",
    )


def _prompts(data: Corpus | Examples, context: int) -> list[list[int]]:
    """Questions, or else the first words of a text."""
    if isinstance(data, Examples) and data.template:
        return [ids for ids in data.prompts(_SAMPLES) if len(ids) < context]
    return [opening(data, min(8, context - 1))] if context > 1 else []


def opening(data: Corpus | Examples, most: int) -> list[int]:
    """The first ids of the text, or of the first example."""
    start = data.read(0)[0] if isinstance(data, Examples) else data.read(0, min(len(data), most))
    return list(start[:most].tolist())


def _usual_rate(model: ModelConfig, muon: bool, tuning: bool) -> float:
    """AdamW's. Beside Muon it moves only the tables and vectors, which bear more."""
    if muon and not tuning:
        return 3e-3 * 768 / max(model.width, 768)
    return (1e-4 if tuning else 6e-4) * 768 / max(model.width, 256)


def _usual_muon_rate(tuning: bool) -> float:
    """An orthogonal update changes a layer's output by the same share at any width."""
    return 0.002 if tuning else 0.02


def _usual_length(model: ModelConfig, per_epoch: int, tuning: bool) -> tuple[int, int]:
    """The windows of a run, and the tokens of a step: a power of two that leaves the run enough steps."""
    if tuning:
        epochs = min(max(30_000_000 // (per_epoch * model.context), 1), 3)
        windows = max(epochs * per_epoch, min(20 * per_epoch, -(-50 * 1024 // model.context)))
        steps, least, most = 250, 1024, 65536
    else:
        windows = min(8 * per_epoch, -(-20 * count_parameters(model) // model.context))
        steps, least, most = 2000, 4096, 524288
    return windows, int(min(max(2 ** int(math.log2(windows * model.context / steps)), least), most))


def _schedule(model: ModelConfig, per_epoch: int, options: Options) -> Recipe:
    """`per_epoch` is in windows."""
    tuning = options.from_ is not None
    usual_windows, usual_tokens = _usual_length(model, per_epoch, tuning)
    if options.batch_tokens is None:
        rows = max(min(usual_tokens // model.context, per_epoch), 1)
    elif not (rows := options.batch_tokens // model.context):
        raise UserError(
            f"--batch-tokens {options.batch_tokens} is less than one window of {model.context} tokens. "
            "Raise it, or lower --context."
        )
    if options.steps:
        windows = options.steps * rows
    else:
        windows = math.ceil(options.epochs * per_epoch) if options.epochs else usual_windows
    pays = flops_per_step(model) < rows * model.context * model.flops_per_token  # less than forward and backward
    muon = options.optimizer == "muon" if options.optimizer else (pays and not tuning) or options.muon_lr is not None
    steps = -(-windows // rows)
    return Recipe(
        model,
        steps,
        rows,
        windows,
        lr=_usual_rate(model, muon, tuning) if options.lr is None else options.lr,
        muon_lr=(_usual_muon_rate(tuning) if options.muon_lr is None else options.muon_lr) if muon else None,
        warmup_steps=min(-(-steps // 20), 700) if options.warmup_steps is None else options.warmup_steps,
        weight_decay=options.weight_decay,
        clip=options.clip,
        val_every=options.val_every or min(max(steps // 10, 10 if tuning else 50), 1000),
        seed=options.seed,
    )
