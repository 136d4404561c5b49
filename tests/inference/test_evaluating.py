"""`score` and the tasks of `evaluate`, against direct computations."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch

import hotloop
from hotloop.ops.twin import TwinOps
from support import build_model, logits, random_weights, twin, write_model

TEXT = "Zoë paid 5 € for the café's 😀 cake, and then she went home. " * 40  # more tokens than one pass takes


@pytest.fixture(params=[False, True], ids=["exact shapes", "padded"])
def model(request, folder, monkeypatch):
    monkeypatch.setattr(TwinOps, "fixed_shapes", request.param)
    return hotloop.load(folder, device="cpu")


@pytest.fixture
def logprobs(model, forward):
    """Of each token of `text`, given as much of `before` as fits."""

    def direct(before, text):
        ids, count = model.tokenizer.encode(before + text)[-49:], len(text.encode())
        return forward(ids[:-1])[range(len(ids) - 1), ids[1:]][-count:]

    return direct


def write_rows(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def windowed_losses(forward, ids, context, stride):
    """Each token's loss in the first window that predicts it."""
    losses, start = {}, 0
    while len(losses) < len(ids) - 1:
        window = ids[start : start + context + 1]
        own = -forward(window[:-1])[range(len(window) - 1), window[1:]]
        losses = dict(enumerate(own.tolist(), start + 1)) | losses
        start += stride
    return [losses[at] for at in sorted(losses)]


def test_score_is_the_log_probability_whatever_the_neighbours(model, logprobs):
    contexts, texts = ["a", "x" * 40, "", TEXT, "b"], ["b", " café", "start", " cut", "y" * 48]
    expected = [logprobs(a or "<|endoftext|>", b).sum().item() for a, b in zip(contexts, texts, strict=True)]
    assert model.score(contexts, texts) == pytest.approx(expected, rel=1e-6)
    assert model.score(contexts[:1], texts[:1]) == pytest.approx(expected[:1], rel=1e-6)
    assert model.score([], []) == []


@pytest.mark.parametrize(
    ("contexts", "texts", "cause"),
    [
        ("a", "b", "two lists"),
        (["a"], [], "equal length"),
        (["a"], [1], "texts"),
        (["a"], [""], "1 to 48 tokens, not 0"),
        (["a"], ["b" * 49], "1 to 48 tokens, not 49"),
    ],
)
def test_score_refuses_what_it_cannot_score(folder, contexts, texts, cause):
    with pytest.raises(hotloop.UserError, match=cause):
        hotloop.load(folder, device="cpu").score(contexts, texts)


@pytest.mark.parametrize(
    ("characters", "options", "tokens"),
    [
        (None, {}, 2679),
        (200, {"stride": 20}, 223),
        (20, {"context": 7, "stride": 1}, 22),
        (20, {"context": 11}, 22),
        (20, {"context": 21}, 22),
        (2, {"stride": 5}, 1),
        (200, {"stride": 20, "limit": 3}, 88),
    ],
    ids=str,
)
def test_perplexity_is_total_loss_over_total_tokens(model, forward, tmp_path, characters, options, tokens):
    (path := tmp_path / "text.txt").write_text(TEXT[:characters], encoding="utf-8")
    context = options.get("context", 48)
    stride = options.get("stride", context)
    total = sum(windowed_losses(forward, model.tokenizer.encode(TEXT[:characters]), context, stride)[:tokens])
    figures = model.evaluate(path, **options)
    assert figures["tokens"] == tokens and f"stride {stride};" in figures["protocol"]
    assert figures["loss"] == pytest.approx(total / tokens, rel=1e-6)
    assert figures["perplexity"] == pytest.approx(math.exp(figures["loss"]))
    assert figures["bits_per_byte"] == pytest.approx(total / math.log(2) / tokens, rel=1e-6)


def test_short_last_window_of_a_long_context_has_its_own_weight(tmp_path, config):
    config = replace(config, layers=1, context=1024)
    exact, ids = build_model(twin(), config), np.random.default_rng(0).integers(256, size=1500, dtype=np.uint16)
    np.save(tmp_path / "tokens.npy", ids)
    losses = windowed_losses(
        lambda x: logits(exact, torch.tensor(x), torch.arange(len(x))).log_softmax(1), ids.tolist(), 1024, 512
    )
    figures = hotloop.load(write_model(tmp_path, config), device="cpu").evaluate(tmp_path / "tokens.npy", stride=512)
    assert (figures["loss"], figures["tokens"]) == (pytest.approx(np.mean(losses), rel=1e-6), 1499)


def test_end_of_text_between_files_is_a_token_but_no_bytes(model, logprobs, tmp_path):
    (tmp_path / "1.txt").write_text("one")
    (tmp_path / "2.txt").write_text("two")
    figures = model.evaluate(tmp_path)
    bits = -logprobs("", "one<|endoftext|>two").sum().item() / math.log(2)
    assert (figures["tokens"], figures["bits_per_byte"]) == (6, pytest.approx(bits / 5, rel=1e-6))


def test_lambada_needs_every_token_of_the_last_word(tmp_path, config):
    """This model's positions alone spell its text, whatever it reads."""
    weights = {name: x * (name == "ln_f.weight") for name, x in random_weights(config).items()}
    weights["wte.weight"] = torch.nn.functional.normalize(random_weights(config)["wte.weight"])
    tokenizer = hotloop.load(write_model(tmp_path, config), device="cpu").tokenizer
    weights["wpe.weight"][:10] = 100 * weights["wte.weight"][tokenizer.encode("the cat sat")[1:]]
    model, exact = (
        hotloop.load(write_model(tmp_path, config, weights), device="cpu"),
        build_model(twin(), config, weights),
    )

    texts = ["the cat sat", "one dog sat", "the cat", "the cat sad", "the cat mat"]
    losses = [exact.losses(x[:-1], torch.arange(len(x) - 1), x[1:]) for x in map(torch.tensor, map(model.ids, texts))]
    path = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in texts])
    figures = model.evaluate(path, task="lambada")
    assert (figures["correct"], figures["examples"], figures["accuracy"]) == (3, 5, 0.6)
    assert math.log(figures["perplexity"]) == pytest.approx(sum(x[-4:].sum().item() for x in losses) / 5, rel=1e-6)
    assert model.evaluate(path, task="lambada", limit=4)["accuracy"] == 0.75


def test_hellaswag_chooses_by_mean_loss_and_by_total(model, logprobs, tmp_path):
    rows, by_sum = [], 0
    for index in range(12):
        before = TEXT[index : 6 * index + 3]
        endings = [TEXT[7 * index + at : 7 * index + at + 2 + at % 3] for at in range(3 + index % 2)]
        scores = [logprobs(before, f" {ending}") for ending in endings]
        label = (int(np.argmax([x.mean() for x in scores])) + (index >= 9)) % len(endings)
        by_sum += np.argmax([x.sum() for x in scores]) == label
        rows.append({"ind": index, "ctx": before, "endings": endings, "label": (int, str, float)[index % 3](label)})
    figures = model.evaluate(write_rows(tmp_path / "rows.jsonl", rows), task="hellaswag")
    assert (figures["correct"], figures["examples"], figures["accuracy"]) == (9, 12, 0.75)
    assert figures["accuracy_unnormalised"] == by_sum / 12 != 0.75


def test_rows_are_read_as_windows_saves_them(model, tmp_path):
    plain = write_rows(tmp_path / "plain.jsonl", [{"text": "a café"}, {"text": "b\u2028 c"}])
    (saved := tmp_path / "saved.jsonl").write_bytes('\ufeff{"Text": "a café"}\r\n\r\n{"text": "b\u2028 c"}'.encode())
    assert model.evaluate(saved, task="lambada") == model.evaluate(plain, task="lambada")


@pytest.mark.parametrize(
    ("task", "line", "cause"),
    [
        ("lambada", "plain text", "not a JSON object"),
        ("lambada", "[1]", "not a JSON object"),
        ("lambada", '{"ctx": "a b"}', "'text' is missing"),
        ("lambada", '{"text": "word"}', "must end with a word"),
        ("lambada", '{"text": "two words "}', "must end with a word"),
        ("lambada", json.dumps({"text": "a " + "b" * 48}), "1 to 48 tokens, not 49"),
        ("lambada", '{"text": "a \\ud83d b"}', "valid text"),
        ("hellaswag", '{"ctx": "a", "endings": ["b", null], "label": 0}', "a list of texts"),
        ("hellaswag", '{"ctx": "a", "endings": ["b", "c"], "label": 2}', "names no ending"),
        ("hellaswag", '{"ctx": "a", "endings": ["b", "c"], "label": ""}', "use val"),
        ("hellaswag", '{"ctx": "a", "endings": ["b", "c"]}', "use val"),
        ("hellaswag", json.dumps({"ctx": "a", "endings": ["b" * 48], "label": 0}), "1 to 48 tokens, not 49"),
    ],
)
def test_bad_row_is_named_by_its_line(folder, tmp_path, task, line, cause):
    (path := tmp_path / "rows.jsonl").write_text(f"\n{line}\n")
    with pytest.raises(hotloop.UserError, match=f"rows.jsonl, line 2: .*{cause}"):
        hotloop.load(folder, device="cpu").evaluate(path, task=task)


@pytest.mark.parametrize("task", ["perplexity", "lambada", "hellaswag"])
def test_no_data_is_refused(folder, task):
    with pytest.raises(hotloop.UserError, match="No data was given"):
        hotloop.load(folder, device="cpu").evaluate([], task=task)


def test_rows_of_text_are_documents(model, tmp_path):
    (tmp_path / "text.txt").write_text("one<|endoftext|>two")
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "one"}, {"text": "two"}])
    assert model.evaluate(rows) == model.evaluate(tmp_path / "text.txt")


def test_of_examples_only_the_answers_are_scored(model, forward, tmp_path):
    turns = [{"role": role, "content": text} for role, text in zip(["user", "assistant"] * 2, "aébc", strict=True)]
    path = write_rows(tmp_path / "rows.jsonl", [{"messages": turns}, {"messages": turns[2:]}])
    total = 0
    first = "User:\na\n\nAssistant:\né<|endoftext|>"
    second = "User:\nb\n\nAssistant:\nc<|endoftext|>"
    for text, count in [(first, 3), (first + second, 2), (second, 2)]:
        ids = model.tokenizer.encode(text)
        total -= forward(ids[:-1])[range(len(ids) - 1), ids[1:]][-count:].sum().item()
    figures = model.evaluate(path)
    assert (figures["tokens"], figures["loss"]) == (7, pytest.approx(total / 7, rel=1e-6))
    assert figures["bits_per_byte"] == pytest.approx(total / math.log(2) / 4, rel=1e-6)
    assert figures["protocol"].startswith("the answers of 2 examples")
    assert model.evaluate(path, limit=1)["tokens"] == 5


@pytest.mark.parametrize("split", ["validation", "test"])
def test_of_a_folder_with_two_splits_the_held_out_files_are_scored(model, tmp_path, split):
    (tmp_path / "train.txt").write_text("trained on")
    (tmp_path / f"{split}.txt").write_text("held")
    figures = model.evaluate(tmp_path)
    assert figures["tokens"] == 3 and figures["protocol"].startswith(f"the {split} files only")
