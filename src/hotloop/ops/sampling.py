"""Picking the next token, in plain PyTorch. `DecodingOps.sample` states the rule."""

import torch
from torch import Tensor

from hotloop.runtime.random import DRAWS, REDRAW


def pick(logits: Tensor, draw: float, temperature: float, top_k: float, top_p: float) -> Tensor:
    if temperature == 0:
        return logits.argmax()
    weights = ((logits.double() - logits.max()) / temperature).exp_()
    if top_k < len(logits):
        weights *= logits >= logits.topk(int(top_k)).values[-1]
    enough = top_p * weights.sum()
    while True:
        ends = weights.cumsum(0)
        token = torch.searchsorted(ends[:-1], draw * ends[-1], right=True)
        likelier = weights.mul_(logits > logits[token]).sum() if top_p < 1 else 0
        if not (likelier > 0 and likelier >= enough):
            return token
        draw = (int(draw * DRAWS) * REDRAW + 1) % DRAWS / DRAWS
