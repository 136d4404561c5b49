"""OpenAI's GPT-2 through `hotloop.load`, against what transformers gave."""

import json

import pytest

import hotloop
from hotloop.data.hub import Repository


@pytest.fixture(scope="module")
def reference(public_data):
    return json.loads((public_data / "gpt2-reference.json").read_text())


@pytest.fixture(scope="module")
def released(reference):
    try:
        for file in "config.json", "tokenizer.json", "model.safetensors":
            Repository(reference["model"]).find(file)
    except hotloop.UserError as error:
        pytest.skip(str(error))
    return hotloop.load("gpt2", device="cpu", slots=3)


def test_greedy_ids_match_the_reference(released, reference):
    wholes = released.complete([each["prompt"] for each in reference["greedy"]], temperature=0, max_tokens=40)
    assert [whole.tokens for whole in wholes] == [each["ids"] for each in reference["greedy"]]


def test_first_window_matches_the_reference(released, reference, public_data, tmp_path):
    text = (public_data / "wikitext2_test.txt").read_text(encoding="utf-8")[:10000]
    (tmp_path / "start.txt").write_text(text, encoding="utf-8")
    figures = released.evaluate(tmp_path / "start.txt", limit=1)
    assert figures["tokens"] == 1024
    assert figures["loss"] == pytest.approx(reference["window_losses"]["wikitext2_test.txt"][0], abs=1e-5)
    size = len(released.tokenizer.decode(released.tokenizer.encode(text)[1:1025]).encode())
    assert 2 ** (figures["bits_per_byte"] * size / 1024) == pytest.approx(figures["perplexity"])
