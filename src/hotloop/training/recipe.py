"""From the user's options and data to a complete recipe. Every default that depends on something else is here."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor

from hotloop.data.batches import Batch, training_batch, windows_per_epoch
from hotloop.data.corpus import Corpus, load_corpus
from hotloop.data.sources import Paths, as_list, find_files, is_token_file
from hotloop.data.tokenizer import Tokenizer, load_tokenizer
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig
from hotloop.model.parameters import count_parameters
from hotloop.training.muon import flops_per_step
from hotloop.training.options import SIZES, Options


@dataclass(frozen=True)
class Data:
    tokenizer: Tokenizer
    training: Corpus
    validation: Corpus | None
    weights: Mapping[str, Tensor] | None = None  # to start from, by the names of `parameter_shapes`
    prompts: Sequence[list[int]] = ()  # whose continuations are shown as training goes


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

    def batch(self, corpus: Corpus, step: int) -> Batch:
        """Steps count from 1."""
        return training_batch(corpus, self.model.context, self.rows, self.seed, step - 1, self.windows, self.lag)

    def rate_factor(self, step: int) -> float:
        """A linear rise over the warm-up, the peak until half-time, and a linear fall towards zero."""
        return min(step / max(self.warmup_steps, 1), 1.0, 2 * (self.steps + 1 - step) / self.steps)


def resolve(paths: Paths, options: Options) -> tuple[Recipe, Data]:
    files = find_files(as_list(paths))
    no_validation = options.val in ("none", ["none"])
    val_files = [] if options.val is None or no_validation else find_files(as_list(options.val))
    if overlap := {file.resolve() for file in val_files}:
        files = [file for file in files if file.resolve() not in overlap] or files

    size = options.size or ("124m" if sum(file.stat().st_size for file in files) >= 100e6 else "tiny")
    layers, heads, width, context = SIZES[size]
    shape = (options.layers or layers, options.heads or heads, options.width or width, options.context or context)
    ModelConfig(*shape, vocabulary=1)  # refuses an impossible shape before the wait for tokenising

    # GPT-2's vocabulary would be nine tenths of a tiny model.
    learn = size == "tiny" and not any(map(is_token_file, files + val_files))
    tokenizer = load_tokenizer(os.fspath(options.tokenizer or ("bpe:2048" if learn else "gpt2")), files)
    model = ModelConfig(*shape, tokenizer.size, options.gelu == "exact", options.bias, options.dropout)

    training, validation = load_corpus(files, tokenizer), None
    if val_files:
        validation = load_corpus(val_files, tokenizer)
        if len(validation) < 2:
            raise UserError(
                f"The validation data has {len(validation)} tokens and needs 2. Add to it, or use --val none."
            )
    elif not no_validation and len(training) >= 2000:
        training, validation = training.split(len(training) - min(len(training) // 20, 1 << 20))
    return _schedule(model, training, options), Data(tokenizer, training, validation)


def _usual_rate(model: ModelConfig, muon: bool) -> float:
    """AdamW's. Beside Muon it moves only the tables and vectors, which bear more."""
    return (3e-3 if muon else 6e-4) * 768 / max(model.width, 768 if muon else 256)


def _usual_muon_rate(model: ModelConfig) -> float:
    return 0.02 * 768 / max(model.width, 768)


def _schedule(model: ModelConfig, training: Corpus, options: Options) -> Recipe:
    per_epoch = windows_per_epoch(training, model.context)
    usual_windows = min(8 * per_epoch, -(-20 * count_parameters(model) // model.context))
    if options.batch_tokens is None:  # a power of two that leaves a run of the usual length some 2,000 steps or more
        tokens = min(max(2 ** int(math.log2(usual_windows * model.context / 2000)), 4096), 524288)
        rows = max(min(int(tokens) // model.context, per_epoch), 1)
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
    muon = options.optimizer == "muon" if options.optimizer else pays or options.muon_lr is not None
    steps = -(-windows // rows)
    return Recipe(
        model,
        steps,
        rows,
        windows,
        lr=_usual_rate(model, muon) if options.lr is None else options.lr,
        muon_lr=(_usual_muon_rate(model) if options.muon_lr is None else options.muon_lr) if muon else None,
        warmup_steps=min(-(-steps // 20), 700) if options.warmup_steps is None else options.warmup_steps,
        weight_decay=options.weight_decay,
        clip=options.clip,
        val_every=options.val_every or min(max(steps // 10, 50), 1000),
        seed=options.seed,
    )
