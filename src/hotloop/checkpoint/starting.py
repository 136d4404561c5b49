"""A stored model as the start of a run: paired with a tokenizer, and with its tables resized."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hotloop.checkpoint.huggingface import HEAD
from hotloop.checkpoint.source import MOST_PADDING, Source
from hotloop.data.tokenizer import Tokenizer
from hotloop.errors import UserError
from hotloop.model.config import ModelConfig


def load_start(
    source: Source, named: Tokenizer | None, add_tokens: Sequence[str], context: int | None
) -> tuple[ModelConfig, Tokenizer, dict[str, Tensor]]:
    """`named` is a tokenizer that the user or the data asks for. The model gets exactly a row for each token."""
    config = source.config()
    if (context := context or config.context) > config.context:
        raise UserError(f"{source.name} has learnt {config.context:,} positions. Lower --context to that or less.")
    tokenizer, learnt = _pair(source, config, named)
    tokenizer, weights = tokenizer.with_tokens(add_tokens), source.tensors(config)
    for name in weights.keys() & {"wte.weight", HEAD}:
        weights[name] = table = weights[name][:learnt]
        if new := tokenizer.size - learnt:
            # A new token's logit is then the mean of the others. Near zero, it would outbid all of released GPT-2's.
            weights[name] = torch.cat([table.float(), table.float().mean(0).expand(new, -1)])
    weights["wpe.weight"] = weights["wpe.weight"][:context]
    return replace(config, context=context, vocabulary=tokenizer.size), tokenizer, weights


def _pair(source: Source, config: ModelConfig, named: Tokenizer | None) -> tuple[Tokenizer, int]:
    """The tokenizer, and how many of its ids the model has learnt. Any others must be added tokens."""
    rows, own = config.vocabulary, source.own_tokenizer()
    if own and named:
        smaller, larger = sorted((named, own), key=lambda each: each.size)
        if not smaller.vocabulary().items() <= larger.vocabulary().items():
            raise UserError(
                f"{source.name} has a tokenizer of its own, and that of --tokenizer or of the data gives other ids. "
                "Train on text, without --tokenizer."
            )
        tokenizer = larger.with_template(named.chat_template or own.chat_template)
        tokenizer = tokenizer.with_plain_end(named.plain_end or own.plain_end)
    else:
        tokenizer = own or named or source.assumed_tokenizer(config)
    learnt = min((own or tokenizer).size, rows)
    padded = rows - learnt <= MOST_PADDING and (own or rows % 8 == 0)
    if not (learnt == rows or padded) or not tokenizer.added.issuperset(range(learnt, tokenizer.size)):
        raise UserError(
            f"The tokenizer has {tokenizer.size:,} tokens, but {source.name} has {rows:,}. "
            "Use the tokenizer that it was trained with, and data that is text or was made with that one."
        )
    return tokenizer, learnt
