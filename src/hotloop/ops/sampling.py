"""Picking the next token, in plain PyTorch. `DecodingOps.sample` states the rule."""

import torch
from torch import Tensor


def pick(logits: Tensor, draw: float, temperature: float, top_k: float, top_p: float) -> Tensor:
    if temperature == 0:
        return logits.argmax()
    weights = ((logits.double() - logits.max()) / temperature).exp_()
    if top_k < len(logits):
        weights *= logits >= logits.topk(int(top_k)).values[-1]
    if top_p < 1:
        total = weights.sum()
        # Tokens below this bound cannot weigh 1 - top_p even all together, and so are spared the sort.
        likely = weights[weights >= (1 - top_p) * total / len(weights)].sort(descending=True).values
        weights *= weights >= likely[torch.searchsorted(likely.cumsum(0)[:-1], top_p * total)]
    ends = weights.cumsum(0)
    return torch.searchsorted(ends[:-1], draw * ends[-1], right=True)
