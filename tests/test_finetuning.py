"""`hotloop train --from`, from the user's files to the answers of the new model."""

import json
import pickle
import shutil
from dataclasses import asdict, replace
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from starlette.testclient import TestClient
from torch.nn.utils.rnn import pad_sequence

import hotloop
from hotloop.cli import main
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.errors import UserError
from hotloop.inference.request import Request
from hotloop.model.config import ModelConfig
from hotloop.serving.app import Api
from hotloop.serving.options import Serving
from hotloop.training.options import Options
from hotloop.training.recipe import resolve
from support import load_in_transformers, random_weights, read_metrics, trace, write_model

CONFIG = ModelConfig(layers=2, heads=2, width=32, context=128, vocabulary=257)
PAIRS = [(chr(97 + i) * (1 + i % 3) + "?", chr(65 + i) * (1 + i % 4)) for i in range(20)]


def write_rows(name, pairs):
    Path(name).write_text("".join(json.dumps({"prompt": a, "completion": b}) + "\n" for a, b in pairs))
    return name


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_model(Path("base"), CONFIG)
    write_rows("rows.jsonl", PAIRS)
    Path("text.txt").write_text("Some words to learn. " * 10)


def tune(data="rows.jsonl", out="run", **options):
    return hotloop.train(data, out=out, **{"from_": "base", "device": "cpu"} | options).out


def command(line):
    return main(line.split())


def losses(folder):
    return [line["loss"] for line in read_metrics(folder)]


def transformers_losses(data, **options):
    """Of a usual loop, padded and masked, on the examples of each of hotloop's steps. Also the trained model."""
    from transformers import AutoModelForCausalLM

    recipe, loaded = resolve(data, Options(**options))
    model = AutoModelForCausalLM.from_pretrained(options["from_"], attn_implementation="eager").eval()  # no dropout
    matrices, vectors = ([x for x in model.parameters() if x.ndim == ndim] for ndim in (2, 1))
    groups = [{"params": matrices}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.95), weight_decay=recipe.weight_decay)
    found = []
    for step in range(1, recipe.steps + 1):
        packed = torch.from_numpy(recipe.batch(loaded.training, step).array).long()
        rows = packed.tensor_split(torch.where(packed[1] == 0)[0], dim=1)
        padded = pad_sequence([row.T for row in rows if (row[2] >= 0).any()], batch_first=True, padding_value=-1)
        ids, _, targets = padded.unbind(2)
        logits = model(ids.clamp(min=0), attention_mask=ids >= 0).logits
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), ignore_index=-1)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), recipe.clip)
        for group in optimizer.param_groups:
            group["lr"] = recipe.lr * recipe.rate_factor(step)
        optimizer.step()
        optimizer.zero_grad()
        found.append(loss.item())
    return found, model


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"exact_gelu": True, "epsilon": 1e-2, "inner": 40},
        {"scale_by_size": False},
        {"scale_by_layer": True},
        {"tied": False},
    ],
    ids=str,
)
def test_ten_steps_match_transformers_and_so_does_the_export(changes):
    write_model(Path("base"), replace(CONFIG, **changes))
    options = {"from_": "base", "steps": 10, "batch_tokens": 256, "lr": 1e-3}
    run = tune(**options)
    expected, trained = transformers_losses("rows.jsonl", **options)
    assert losses(run) == pytest.approx(expected, rel=1e-5)

    ours, ids = hotloop.load(run, device="cpu"), torch.tensor([list(b"Once upon a time")])
    assert ours.config == replace(CONFIG, **changes)
    for model in load_in_transformers(run)[0], trained:
        total = -15 * model(ids, labels=ids).loss.item()
        assert ours.score(["O"], ["nce upon a time"]) == pytest.approx([total], rel=1e-5)


def test_model_answers_a_bare_question_and_stops(capsys):
    assert command("train rows.jsonl --from base --out run --steps 150 --lr 1e-2 --context 64 --device cpu") == 0
    notes = capsys.readouterr().err
    assert "20 rows kept" in notes and "a?" in notes and "[[A<|endoftext|>]]" in notes
    assert "at most 64 tokens, not 128" in notes

    model, (questions, answers) = hotloop.load("run", device="cpu"), zip(*PAIRS, strict=True)
    pieces = model.complete(questions, temperature=0)
    assert [(each.text, each.finish_reason) for each in pieces] == [(answer, "stop") for answer in answers]
    assert command("generate run bb? --temperature 0 --device cpu") == 0
    assert capsys.readouterr().out == "bb?\nBB\n"

    messages = [{"role": "user", "content": "bb?"}]
    spelt = load_in_transformers("run")[1].apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
    assert model.generate(spelt, raw=True, temperature=0) == "BB"
    assert model.complete(["bb?"], raw=True, seed=0) == model.complete([list(b"bb?")], seed=0)


@pytest.mark.parametrize("plain", [False, True])
def test_generate_and_chat_give_a_question_the_ids_that_it_had_in_training(plain, monkeypatch):
    question = " Is a<|endoftext|>b {0}?\n"
    rows = write_rows("one.jsonl", [(question, "No")])
    (expected,) = resolve(rows, Options(from_="base", plain_end_of_text=plain))[1].prompts
    assert (256 in expected) != plain
    model, seen = hotloop.load(tune(rows, steps=1, plain_end_of_text=plain), device="cpu"), []
    monkeypatch.setattr("hotloop.inference.model.Request", lambda ids, *rest: seen.append(ids) or Request(ids, *rest))
    model.generate(question, max_tokens=1)
    with TestClient(Api(model, Serving(), None).app, "http://localhost") as client:
        body = {"messages": [{"role": "user", "content": question}], "max_tokens": 1}
        assert client.post("/v1/chat/completions", json=body).status_code == 200
    assert seen[-2:] == [expected] * 2


def test_plain_end_of_text_travels_with_prepared_data_and_the_model():
    text = "a<|endoftext|>b"
    assert command("prepare text.txt --out prepared --tokenizer base --plain-end-of-text") == 0
    run = tune(out="second", data="text.txt", from_=tune("prepared", steps=1), steps=1, add_token="<new>")
    assert hotloop.load(run).tokenizer.encode(text) == load_in_transformers(run)[1].encode(text) == list(text.encode())
    other = hotloop.load(run, device="cpu", plain_end_of_text=False)
    assert other.tokenizer.encode(text) == [97, 256, 98]
    with pytest.raises(UserError, match="prepared with --plain-end-of-text"):
        other.evaluate("prepared")


def test_new_model_of_plain_text_does_not_inherit_a_chat_template():
    Path("base/chat_template.jinja").write_text("{{ messages }}")
    new, tuned = (resolve("text.txt", Options.of({name: "base"}))[1].tokenizer for name in ("tokenizer", "from"))
    assert (new.chat_template, tuned.chat_template) == (None, "{{ messages }}")


def test_loss_is_the_mean_over_a_step_however_it_is_split():
    rows = write_rows("unequal.jsonl", [("q" * 100, "a"), ("q", "a" * 100), ("q" * 50, "a" * 40)])
    whole, split = (
        read_metrics(tune(rows, f"run{tokens}", epochs=3, batch_tokens=256, micro_batch_tokens=tokens, lr=1e-3))
        for tokens in (256, 128)
    )
    assert len(whole) == 5  # the last is short
    for name in "loss", "grad_norm":
        assert [line[name] for line in split] == pytest.approx([line[name] for line in whole], rel=1e-5)


@pytest.mark.parametrize("tied", [True, False])
def test_added_token_leaves_the_model_as_it_was(tied):
    """As in released GPT-2, all logits are far below zero."""
    config = replace(CONFIG, tied=tied, vocabulary=320)  # with padding, which must not count
    weights = random_weights(config)
    weights["ln_f.weight"][0], weights["ln_f.bias"][0] = 0, -50
    weights["wte.weight" if tied else "lm_head.weight"][:257, 0] = 2
    write_model(Path("base"), config, weights)
    runs = [tune(out=f"run{len(added)}", steps=1, lr=0, add_token=added) for added in ([], ["<|tool|>"])]
    before, after = (hotloop.load(run, device="cpu") for run in runs)
    assert (before.config.vocabulary, after.config.vocabulary) == (257, 258)
    assert after.tokenizer.encode("a<|tool|>") == load_in_transformers(runs[1])[1].encode("a<|tool|>") == [97, 257]
    assert 0 <= losses(runs[1])[0] - losses(runs[0])[0] < 1 / 257  # the mean logit has at most the mean probability
    assert after.generate("a", temperature=0, max_tokens=20) == before.generate("a", temperature=0, max_tokens=20)


def test_vocabulary_beyond_16_bits():
    definition = json.loads(load_tokenizer("bytes", []).definition)
    definition["model"]["vocab"] |= {f"unused{i}": i for i in range(256, 70000)} | {"語": 70000}
    definition |= {"pre_tokenizer": None, "decoder": {"type": "Fuse"}, "added_tokens": []}
    Path("large.json").write_text(json.dumps(definition))
    Path("words.txt").write_text("a語" * 8, encoding="utf-8")
    shape = {"layers": 1, "heads": 1, "width": 8, "context": 16}
    run = tune("words.txt", from_=None, tokenizer="large.json", steps=40, lr=0.03, optimizer="adamw", **shape)
    (piece,) = hotloop.load(run, device="cpu").complete(["a"], temperature=0, max_tokens=2)
    assert (piece.tokens, piece.text) == ([70000, 97], "語a")


@pytest.mark.parametrize("tokenizer", ["chars", "bpe:260"])
def test_new_model_learns_its_tokenizer_from_the_named_fields(tokenizer):
    Path("own.jsonl").write_text(json.dumps({"q": "éé", "a": "!", "unused": "zzzzzzzzΩ"}))
    options = {"tokenizer": tokenizer, "prompt_field": "q", "completion_field": "a"}
    learnt = resolve("own.jsonl", Options(**options))[1].tokenizer
    assert len(learnt.encode("é")) == 1 and not {"Ω", "zz"} & learnt.vocabulary().keys() and learnt.chat_template


def test_gelu_dropout_and_context_come_from_the_model_unless_given():
    stored = replace(CONFIG, exact_gelu=True, dropout=0.1, attention_dropout=0.3)
    write_model(Path("base"), stored)
    assert hotloop.load(tune(steps=1), device="cpu").config == stored
    run = tune(out="other", steps=1, lr=0, gelu="tanh", dropout=0, context=40)
    assert hotloop.load(run, device="cpu").config == replace(CONFIG, context=40)
    assert torch.equal(
        load_file(run / "model.safetensors")["transformer.wpe.weight"], random_weights(CONFIG)["wpe.weight"][:40]
    )


def test_defaults_follow_from_the_data_and_are_the_same_every_time():
    write_rows("many.jsonl", [(f"{i} + 1?", str(i + 1)) for i in range(2000)])
    (recipe, data), (again, same) = (resolve("many.jsonl", Options.of({name: "base"})) for name in ("from", "from_"))
    assert json.dumps(asdict(recipe)) == json.dumps(asdict(again))
    assert data.training.fingerprint() == same.training.fingerprint()
    assert (data.training.rows, data.validation.rows, recipe.muon_lr) == (1900, 100, None)
    assert recipe.windows == 3 * len(data.training.windows(128))
    assert data.prompts == data.validation.prompts(3)


def test_tokenizer_travels_with_its_template_and_special_tokens():
    path = Path("base/tokenizer_config.json")
    template = (
        "{% for m in messages %}{{ m.content + (eos_token if m.role == 'assistant' else pad_token) }}{% endfor %}"
    )
    path.write_text(
        json.dumps(
            json.loads(path.read_text()) | {"pad_token": "<pad>", "eos_token": "<end>", "chat_template": template}
        )
    )
    model, tokenizer = load_in_transformers(tune(steps=1))
    assert (tokenizer.pad_token, tokenizer.chat_template, model.config.vocab_size) == ("<pad>", template, 259)
    assert model.generation_config.eos_token_id == [256, tokenizer.eos_token_id]


def test_spreadsheet_trains_exactly_as_its_clean_twin():
    pairs = [("Two\nlines; or one?", 'Say "two"'), ("Sodium?", "NA"), ("Café?", "1,5")]
    Path("sheet.csv").write_bytes(
        '\ufeffMy questions;\r\n\r\nFrage;Antwort\r\n"Two\r\nlines; or one?";"Say ""two"""\r\n'
        ";\r\nSodium?;NA\r\n\r\nCafé?;1,5\r\n".encode()
    )
    sheet = tune("sheet.csv", "sheet", steps=3, prompt_field="frage", completion_field="antwort")
    assert trace(sheet) == trace(tune(write_rows("clean.jsonl", pairs), steps=3))


def test_prepared_folder_trains_as_its_source_does(capsys):
    assert command("prepare rows.jsonl --out prepared --tokenizer base") == 0
    assert "prepared" in capsys.readouterr().out
    assert trace(tune("prepared", "first", steps=2)) == trace(tune(steps=2))


@pytest.mark.parametrize("tokens", [2, 50, 128, 129])
def test_little_text_trains_for_three_epochs(tokens):
    Path("little.txt").write_text("x" * tokens)
    assert read_metrics(tune("little.txt", epochs=3))[-1]["tokens"] == 3 * (tokens - 1)


def test_one_row_trains_and_validation_rows_may_be_longer(caplog):
    longer = write_rows("longer.jsonl", [("q" * 20, "a" * 20), ("q", "a" * 500), ("q" * 500, "a")])
    metrics = read_metrics(tune(write_rows("one.jsonl", PAIRS[:1]), val=longer, epochs=3))
    assert len(metrics) == 3 and metrics[-1]["val_loss"] > 0
    assert "Validation rows: 2 rows kept, 1 of them cut; 1 skipped" in caplog.text


MISTAKES = {
    "rows.jsonl --from ./absent": "is not a model",
    "rows.jsonl --layers 3": "Leave out --layers",
    "rows.jsonl --size 124m": "Leave out --size",
    "rows.jsonl --no-bias": "Leave out --no-bias",
    "rows.jsonl --context 129": "learnt 128 positions",
    "rows.jsonl --context 8": "No example is left",
    "rows.jsonl --prompt-field q": "no field 'q'",
    "rows.jsonl --val long.jsonl": "In the validation data: No example is left",
    "rows.jsonl --add-token=": "--add-token",
    "text.txt --tokenizer chars": "gives other ids",
    "text.txt --from bare": "--tokenizer",
    "text.txt --from bare --tokenizer chars": "but bare has 257",
    "text.txt --from bare --tokenizer bpe:265": "but bare has 257",
    "characters": "gives other ids",
    "beyond.bin": "holds the id 257",
    "empty.txt": "empty",
    "one.txt": "at least 2 tokens",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_is_refused_before_the_first_step(mistake, capsys):
    shutil.copytree("base", "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    write_rows("long.jsonl", [("q" * 500, "a")])
    Path("characters").mkdir()
    Path("characters/meta.pkl").write_bytes(pickle.dumps({"itos": {0: "a", 1: "b"}}))
    np.array([0, 1, 0], np.uint16).tofile("characters/train.bin")
    np.array([1, 257, 3], np.uint16).tofile("beyond.bin")
    Path("empty.txt").touch()
    Path("one.txt").write_text("x")
    assert command(f"train --out run --from base --device cpu {mistake}") == 2
    message = capsys.readouterr().err
    assert MISTAKES[mistake] in message and len(message.splitlines()) <= 2
    assert not Path("run").exists()
