"""A wrong type, device or shape is refused by name, before any kernel runs."""

import subprocess
import sys

import pytest
import torch

import hotloop
from hotloop import functional as hf

X, ELSEWHERE, IDS = torch.ones(4, 8), torch.ones(4, 8, device="meta"), torch.zeros(4, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: hf.add(X, X.T), r"add: .*broadcast.*\(4, 8\).*\(8, 4\)"),
        (lambda: hf.add(X, ELSEWHERE), "other is on meta"),
        (lambda: hf.add(X, "1"), "must be a tensor, not str"),
        (lambda: hf.gelu(IDS), "int64. Convert it to torch.float32"),
        (lambda: hf.gelu(X.to_sparse()), "dense"),
        (lambda: hf.gelu(X, "fast"), "'none' or 'tanh'"),
        (lambda: hf.dropout(X, 1.5), "p must be a number from 0 to 1"),
        (lambda: hf.cast(X, torch.int8), "not torch.int8"),
        (lambda: hf.embedding(X, X), "input is torch.float32"),
        (lambda: hf.embedding(IDS, X[0]), r"\(rows, width\)"),
        (lambda: hf.embedding(IDS + 4, X), "4 is not a row of a table of 4"),
        (lambda: hf.embedding(IDS - 1, X), "-1 is not a row"),
        (lambda: hf.embedding(IDS, X, padding_idx=4), "padding_idx"),
        (lambda: hf.embedding(IDS, X, padding_idx=1.5), "padding_idx .* not 1.5"),
        (lambda: hf.embedding(IDS, ELSEWHERE), "input is on cpu"),
        (lambda: hf.layer_norm(X, 4), r"normalized_shape \(4,\)"),
        (lambda: hf.layer_norm(X, 8, X[0], X[0, :4]), r"bias is \(4,\)"),
        (lambda: hf.layer_norm(X, 8, X[0].double()), "weight is torch.float64"),
        (lambda: hf.layer_norm(X, 8, ELSEWHERE[0]), "weight is on meta"),
        (lambda: hf.batched_matmul(X, X), r"a is \(4, 8\), b is \(4, 8\)"),
        (lambda: hf.batched_matmul(X[0], X.T), r"a must be \(..., m, k\)"),
        (lambda: hf.batched_matmul(X.expand(2, 4, 8), X.T.expand(3, 8, 4)), r"b is \(3, 8, 4\)"),
        (lambda: hf.batched_matmul(X, X.T.half()), "but b is torch.float16"),
        (lambda: hf.batched_matmul(X, X.T, beta=1), "Give c"),
        (lambda: hf.batched_matmul(X, X.T, beta=1, c=X), r"c must broadcast to the result's shape \(4, 4\)"),
        (lambda: hf.batched_matmul(X, X, transpose_a="N"), "transpose_a must be True or False, not 'N'"),
        (lambda: hf.batched_matmul(X, X, transpose_b="N"), "transpose_b must be True or False"),
        (lambda: hf.linear_gelu(X, X.T), r"weight \(out, in\)"),
        (lambda: hf.linear_gelu(X, X, X[0]), r"bias is \(8,\)"),
        (lambda: hf.attention(X, X.T, X), r"key is \(8, 4\)"),
        (lambda: hf.attention(X, X, X[:3]), r"value is \(3, 8\)"),
        (lambda: hf.attention(X, X, X, X), r"attn_mask must broadcast to \(4, 4\)"),
        (lambda: hf.attention(X, X, X, IDS), "attn_mask is torch.int64"),
        (lambda: hf.attention(X, X, ELSEWHERE), "value is on meta"),
        (lambda: hf.attention(X, X, X, scale=X[0, 0]), "scale must be a plain number, not Tensor"),
        (lambda: hf.attention(X, X, X, is_causal="no"), "is_causal must be True or False"),
        (lambda: hf.attention(X, X, X, dropout_p=-1), "dropout_p"),
        (lambda: hf.linear_cross_entropy(X, X, IDS[:3]), r"target is \(3,\)"),
        (lambda: hf.linear_cross_entropy(X, X, IDS.float()), "target is torch.float32"),
        (lambda: hf.linear_cross_entropy(X, X, IDS + 4), "4 is not a row"),
        (lambda: hf.linear_cross_entropy(X, X, IDS - 1), "-1 is not a row"),
        (lambda: hf.linear_cross_entropy(X, X, IDS, reduction="max"), "'mean', 'sum' or 'none'"),
    ],
)
def test_refused(call, message):
    with pytest.raises(hotloop.TensorError, match=message):
        call()


def test_context_on_a_cpu_has_no_graphs():
    with hotloop.Context("cpu") as context, pytest.raises(hotloop.UserError, match="needs a GPU"):
        context.graph(lambda: None)


@pytest.mark.gpu
@pytest.mark.parametrize("call", ["embedding(ids, x)", "linear_cross_entropy(x, x, ids)"])
def test_id_outside_its_table_stops_the_gpu_with_a_message(call):
    program = f"""import hotloop, torch
x, ids = torch.ones(4, 8, device="cuda").bfloat16(), torch.tensor([0, 1, 2, 10**9], device="cuda")
hotloop.functional.{call}.cpu()"""
    process = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert process.returncode and "beyond the last row" in process.stdout + process.stderr
