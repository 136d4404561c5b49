"""Which model and tokenizer a run starts from: a new one of some size, or a stored one."""

import logging
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from torch import Tensor

from hotloop.checkpoint.source import Source, named_tokenizer
from hotloop.checkpoint.starting import load_start
from hotloop.checkpoint.stored import GPT2_VOCABULARY
from hotloop.data.origins import implied_tokenizer
from hotloop.data.sources import is_token_file
from hotloop.data.tokenizer import Tokenizer
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig
from hotloop.training.options import SIZES, Options, Tuning
from hotloop.words import counted

log = logging.getLogger("hotloop")

Start = tuple[ModelConfig, Tokenizer, Mapping[str, Tensor] | None]  # the weights, if the model is a stored one


def choose_model(files: list[Path], val_files: list[Path], options: Options) -> Start:
    begin = _new_model if options.from_ is None else _stored_model
    model, tokenizer, weights = begin(files, val_files, options)
    return _varied(model, options), tokenizer.with_plain_end(options.plain_end_of_text), weights


def model_without_data(options: Tuning) -> ModelConfig:
    """The one that `choose_model` would give for ample text."""
    if options.from_ is not None:
        return choose_model([], [], options)[0]
    size = options.size or "124m"
    spec = options.tokenizer or _usual_tokenizer(size, [])
    learnt = int(spec[4:]) if re.fullmatch(r"bpe:\d+", spec) else None
    if known := options.vocabulary or learnt or (GPT2_VOCABULARY if spec == "gpt2" else None):
        vocabulary = known + len(set(options.added_tokens))
    elif spec == "chars":
        raise UserError("--tokenizer chars is learnt from text. Give --data, or its size as --vocabulary.")
    else:
        vocabulary = named_tokenizer(spec).with_tokens(options.added_tokens).size
    return _varied(replace(_shape(size, options), vocabulary=vocabulary), options)


def _varied(model: ModelConfig, options: Options) -> ModelConfig:
    """By the options that change no parameter's shape."""
    if options.gelu:
        model = replace(model, exact_gelu=options.gelu == "exact")
    if options.dropout is not None:
        model = replace(model, dropout=options.dropout, embedding_dropout=None, attention_dropout=None)
    return model


def _shape(size: str, options: Options) -> ModelConfig:
    """Of a new model, whose vocabulary is still to be set."""
    layers, heads, width, context = SIZES[size]
    shape = (options.layers or layers, options.heads or heads, options.width or width, options.context or context)
    return ModelConfig(*shape, vocabulary=1, bias=options.bias is not False)


def _usual_tokenizer(size: str, files: list[Path]) -> str:
    """GPT-2's vocabulary would be nine tenths of a tiny model."""
    return "bpe:2048" if size == "tiny" and not any(map(is_token_file, files)) else "gpt2"


def _asked_tokenizer(files: list[Path], val_files: list[Path], options: Options) -> Tokenizer | None:
    if options.tokenizer:
        return named_tokenizer(options.tokenizer, files, options.fields)
    return implied_tokenizer(files + val_files)


def _new_model(files: list[Path], val_files: list[Path], options: Options) -> Start:
    size = options.size or ("124m" if sum(file.stat().st_size for file in files) >= 100e6 else "tiny")
    model = _shape(size, options)  # may refuse, before any long wait
    usual = _usual_tokenizer(size, files + val_files)
    tokenizer = _asked_tokenizer(files, val_files, options) or load_tokenizer(usual, files, options.fields)
    tokenizer = tokenizer.with_tokens(options.added_tokens)
    return replace(model, vocabulary=tokenizer.size), tokenizer, None


def _stored_model(files: list[Path], val_files: list[Path], options: Options) -> Start:
    source = Source(options.from_)
    model = source.config()
    shape = model.layers, model.heads, model.width
    own = {"size": next((name for name, size in SIZES.items() if size[:3] == shape), None), "bias": model.bias}
    for name, value in (own | dict(zip(("layers", "heads", "width"), shape, strict=True))).items():
        if getattr(options, name) not in (None, value):
            raise UserError(
                f"{source.name} has {counted(model.layers, 'layer')}, {counted(model.heads, 'head')}, "
                f"width {model.width} and "
                f"{'' if model.bias else 'no '}biases. Leave out --{'no-' * (value is True)}{name}, or --from."
            )
    tokenizer = _asked_tokenizer(files, val_files, options)
    start = load_start(source, tokenizer, options.added_tokens, options.context)
    if options.context and options.context < model.context:
        log.warning(f"--context: the new model will read at most {options.context:,} tokens, not {model.context:,}.")
    return start
