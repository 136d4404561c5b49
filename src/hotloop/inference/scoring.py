"""How likely given tokens are. Every task of evaluation, `score` and the server's echo come through here."""

from collections import deque
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hotloop.inference.passes import FEWEST_TOKENS, Ids, Packer, Sizes
from hotloop.inference.request import Likelihood
from hotloop.model.gpt2 import GPT2
from hotloop.runtime.transfer import Arriving, send

_LOGITS_AT_ONCE = 1 << 26


class Passage(NamedTuple):
    ids: Ids  # at most one more than the context: the last is never read
    scored: int  # how many of the last ones; at least one, and never the first


class Scores(NamedTuple):
    logprobs: NDArray[np.float32]  # (scored,)
    top_ids: NDArray[np.int64]  # (scored, top), the likeliest first
    top_logprobs: NDArray[np.float32]

    def with_top(self, top: int) -> "Scores":
        return Scores(self.logprobs, self.top_ids[:, :top], self.top_logprobs[:, :top])

    def likelihoods(self) -> list[Likelihood]:
        rows = zip(*(part.tolist() for part in self), strict=True)
        return [Likelihood(own, list(zip(ids, values, strict=True))) for own, ids, values in rows]


def rank(logprobs: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
    """The parts of `Scores`, on the device."""
    if top != 1:
        values, ids = logprobs.topk(min(top, logprobs.shape[1]))
    elif logprobs.is_cpu:  # where NumPy's search is several times as fast
        ids = torch.from_numpy(logprobs.numpy().argmax(1))[:, None]
        values = logprobs.gather(1, ids)
    else:
        values, ids = logprobs.max(1, keepdim=True)
    return logprobs.gather(1, tokens[:, None].long())[:, 0], ids, values


def _split(pack: list[Passage], arriving: Arriving) -> Iterator[Scores]:
    parts = [part.numpy() for part in arriving.read()]
    for start, end in pairwise(accumulate((passage.scored for passage in pack), initial=0)):
        yield Scores(*(part[start:end] for part in parts))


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
            return Arriving(*map(torch.cat, zip(*self._ranked(x, top), strict=True)))
        self._x[: len(x)] = x  # without rivals to name, the logits need never be stored
        self._sizes.prepared(padded)[0]()
        return Arriving(-self._losses[: len(x)], *self._losses.new_empty(2, len(x), 0))

    def _ranked(self, x: Tensor, top: int) -> Iterator[tuple[Tensor, ...]]:
        """For some rows at a time, whose logits use one buffer. On a CPU, where fresh pages cost, so does the rest."""
        ops, config = self._model.ops, self._model.config
        rows = min(max(_LOGITS_AT_ONCE // config.padded_vocabulary, 1), len(x))
        buffer = ops.context.empty(rows, config.padded_vocabulary)
        for chunk, targets in zip(x.split(rows), self._targets[: len(x)].split(rows), strict=True):
            ops.head(chunk, self._model.weights.head, logits := buffer[: len(chunk)])
            logits[:, config.vocabulary :] = -torch.inf  # leaving the padding out would take a copy
            logprobs = torch.log_softmax(logits, 1, out=logits) if logits.is_cpu else logits.log_softmax(1)
            yield rank(logprobs, targets, min(top, config.vocabulary))

    def _find_losses(self, rows: int) -> None:
        model, x, targets = self._model, self._x[:rows], self._targets[:rows]
        self._losses[:rows] = model.ops.head_loss(x, model.weights.head, model.config.vocabulary, targets)
