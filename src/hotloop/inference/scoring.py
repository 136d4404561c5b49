"""How likely given tokens are. Every task of evaluation, `score` and the server's echo come through here."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotloop.inference.passes import FEWEST_TOKENS, Ids, Packer, Sizes
from hotloop.inference.request import Likelihood
from hotloop.model.gpt2 import GPT2
from hotloop.runtime.transfer import Arriving, send

_ROWS_OF_LOGITS = 256  # at once


class Passage(NamedTuple):
    ids: Ids  # at most one more than the context: the last is never read
    scored: int  # how many of the last ones; at least one, and never the first


class Scores(NamedTuple):
    logprobs: NDArray[np.float32]  # (scored,)
    top_ids: NDArray[np.int64]  # (scored, top), the likeliest first
    top_logprobs: NDArray[np.float32]

    def likelihoods(self, top: int) -> list[Likelihood]:
        rows = zip(*(part.tolist() for part in self), strict=True)
        return [Likelihood(own, list(zip(ids[:top], values, strict=False))) for own, ids, values in rows]


def rank(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of `Scores`, on the device."""
    logprobs = logits.log_softmax(1)
    values, ids = logprobs.topk(min(top, logits.shape[1]))
    return logprobs.gather(1, tokens[:, None].long())[:, 0], ids, values


def _split(pack: list[Passage], arriving: Arriving) -> Iterator[Scores]:
    ends = np.cumsum([passage.scored for passage in pack])[:-1]
    return map(Scores, *(np.split(part.numpy(), ends) for part in arriving.read()))


class Scorer:
    """Make and use it inside `with context`."""

    def __init__(self, model: GPT2) -> None:
        self._model, context = model, model.ops.context
        self._packer = Packer(model, 32768 if context.on_gpu else 2048)
        most = self._packer.most_tokens
        self._x = torch.zeros(most, model.config.width, dtype=model.ops.dtype, device=context.device)
        self._targets, self._losses = context.empty(most, dtype=torch.int32), context.empty(most)
        self._sizes = Sizes(model.ops, FEWEST_TOKENS, most, lambda rows: [partial(self._find_losses, rows)])

    def score(self, passages: Iterable[Passage], top: int = 0) -> Iterator[Scores]:
        """In order. The device works on the next pack while the last one's scores are read."""
        launched: deque[tuple[list[Passage], Arriving]] = deque()
        for pack in self._packs(passages):
            launched.append((pack, self._launch(pack, top)))
            if len(launched) > 1:
                yield from _split(*launched.popleft())
        if launched:
            yield from _split(*launched.popleft())

    def _packs(self, passages: Iterable[Passage]) -> Iterator[list[Passage]]:
        pack: list[Passage] = []
        tokens = 0
        for passage in passages:
            if tokens + len(passage.ids) - 1 > self._packer.most_tokens:
                yield pack
                pack, tokens = [], 0
            pack.append(passage)
            tokens += len(passage.ids) - 1
        if pack:
            yield pack

    def _launch(self, pack: list[Passage], top: int) -> Arriving:
        ends = np.cumsum([len(passage.ids) - 1 for passage in pack])
        rows = np.concatenate([np.arange(end - passage.scored, end) for passage, end in zip(pack, ends, strict=True)])
        x = self._packer.hidden([passage.ids[:-1] for passage in pack], rows)
        padded = self._sizes.padded(len(x))
        targets = np.full(padded, -1, np.int32)
        targets[: len(x)] = np.concatenate([passage.ids[-passage.scored :] for passage in pack])
        send(torch.from_numpy(targets), self._targets[:padded])
        if top:
            chunks = zip(x.split(_ROWS_OF_LOGITS), self._targets[: len(x)].split(_ROWS_OF_LOGITS), strict=True)
            return Arriving(*map(torch.cat, zip(*(self._rank(*chunk, top) for chunk in chunks), strict=True)))
        self._x[: len(x)] = x  # without rivals to name, the logits need never be stored
        self._sizes.prepared(padded)[0]()
        return Arriving(-self._losses[: len(x)], *self._losses.new_empty(2, len(x), 0))

    def _rank(self, x: Tensor, targets: Tensor, top: int) -> tuple[Tensor, ...]:
        ops, config = self._model.ops, self._model.config
        logits = ops.context.empty(len(x), config.padded_vocabulary)
        ops.head(x, self._model.weights.head, logits)
        return rank(logits[:, : config.vocabulary], targets, top)

    def _find_losses(self, rows: int) -> None:
        model, x, targets = self._model, self._x[:rows], self._targets[:rows]
        self._losses[:rows] = model.ops.head_loss(x, model.weights.head, model.config.vocabulary, targets)
