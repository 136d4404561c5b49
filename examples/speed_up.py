"""Three changed lines speed up a plain PyTorch GPT. This trains it both ways, and prints the time of a step.

python examples/speed_up.py [--layers 12] [--rows 4] [--length 1024] [--vocabulary 50257] [--steps 20]
"""

import argparse
import time

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import hotloop

WIDTH, HEADS = 768, 12
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class Block(nn.Module):
    def __init__(self, fast: bool) -> None:
        super().__init__()
        self.fast, self.attention_norm, self.mlp_norm = fast, nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.projection = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.attention_norm(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.projection(F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        if self.fast:
            hidden = hotloop.functional.linear_gelu(self.mlp_norm(x), self.up.weight, self.up.bias, "tanh")  # 1
        else:
            hidden = F.gelu(self.up(self.mlp_norm(x)), approximate="tanh")
        return x + self.down(hidden)


def train(fast: bool, layers: int, rows: int, length: int, vocabulary: int, steps: int) -> None:
    torch.manual_seed(0)
    table, head = nn.Embedding(vocabulary, WIDTH), nn.Linear(WIDTH, vocabulary, bias=False)
    body = nn.Sequential(table, *(Block(fast) for _ in range(layers)), nn.LayerNorm(WIDTH))
    parameters = nn.ModuleList([body, head]).to(DEVICE).parameters()
    optimizer = torch.optim.AdamW(parameters, 1e-4, fused=True, capturable=DEVICE == "cuda")

    def step(tokens: Tensor, targets: Tensor) -> Tensor:
        optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=DEVICE == "cuda"):
            if fast:
                loss = hotloop.functional.linear_cross_entropy(body(tokens), head.weight, targets)  # 2
            else:
                loss = F.cross_entropy(head(body(tokens)).flatten(0, 1), targets.flatten())
        loss.backward()
        optimizer.step()
        return loss

    if fast:
        step = hotloop.graphed(step)  # 3

    text = torch.randint(vocabulary, (rows, length + 1), device=DEVICE)
    for count in 2, steps:  # the first two compile, tune and capture
        began = time.perf_counter()
        loss = [step(text[:, :-1], text[:, 1:]) for _ in range(count)][-1].item()
    print(f"{'hotloop' if fast else 'PyTorch'}: loss {loss:.4f}, {(time.perf_counter() - began) / steps * 1e3:.1f} ms")


parser = argparse.ArgumentParser(description=__doc__)
for name, default in {"layers": 12, "rows": 4, "length": 1024, "vocabulary": 50257, "steps": 20}.items():
    parser.add_argument(f"--{name}", type=int, default=default)
for fast in False, True:
    train(fast, **vars(parser.parse_args()))
