import json
from functools import partial

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from transformers import AutoTokenizer

import hotloop
from hotloop.data.chat_template import render, turn_ends
from hotloop.errors import UserError
from hotloop.serving.app import can_chat

MESSAGES = [
    {"role": "system", "content": "<é>"},
    {"role": "user", "content": ""},
    {"role": "assistant", "content": "Hi"},
    {"role": "user", "name": "Al", "content": "ab"},
]


@pytest.fixture
def chat(client):
    return partial(client.chat.completions.create, model="tiny", messages=MESSAGES, seed=1)


def test_answer_fits_the_schema_and_continues_the_prompt_of_transformers(client, model, reference):
    raw = client.chat.completions.with_raw_response.create(
        model="tiny", messages=MESSAGES, seed=1, max_completion_tokens=6, logprobs=True, top_logprobs=2
    )
    answer = ChatCompletion.model_validate_json(raw.text, strict=True, extra="forbid")
    ids = reference[1].apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
    (expected,), (choice,) = model.complete([ids], seed=1, max_tokens=6, temperature=1), answer.choices
    assert (choice.message.content, answer.usage.prompt_tokens) == (expected.text, len(ids))
    assert [len(entry.top_logprobs) for entry in choice.logprobs.content] == [2] * len(expected.tokens)


def test_stream_fits_the_schema_and_adds_up(chat):
    whole, chunks = chat(n=2), list(chat(n=2, stream=True))
    chunks = [ChatCompletionChunk.model_validate(chunk.to_dict(), strict=True, extra="forbid") for chunk in chunks]
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.delta.content for each in own) == choice.message.content
        assert [each.delta.role for each in own] == ["assistant"] + [None] * (len(own) - 1)
        assert own[-1].finish_reason == choice.finish_reason


def test_other_spellings_of_the_same_messages(chat):
    parts = [{"type": "text", "text": text} for text in "ab"]
    other = [MESSAGES[0] | {"role": "developer"}, MESSAGES[2] | {"refusal": None}, MESSAGES[3] | {"content": parts}]
    assert chat(messages=other, max_tokens=5).choices == chat(max_completion_tokens=5).choices


def test_template_may_refuse_messages(chat):
    with pytest.raises(openai.BadRequestError, match=r"messages: .* System comes first"):
        chat(messages=MESSAGES[::-1])


def test_special_tokens_are_those_of_transformers(own_folder):
    path = own_folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bos_token": "^", "eos_token": "$"}))
    ours, theirs = hotloop.load(own_folder, device="cpu").tokenizer, AutoTokenizer.from_pretrained(own_folder)
    assert render(ours, MESSAGES) == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True, tokenize=False)
    assert turn_ends(ours) == ["$"]


def test_template_runs_in_the_sandbox(model):
    with pytest.raises(UserError, match="unsafe"):
        render(model.tokenizer.with_template("{{ messages.append(1) }}"), [])


def test_broken_template_turns_chat_off_and_says_so(own_folder, caplog):
    (own_folder / "chat_template.jinja").write_text("{% if %}")
    assert not can_chat(hotloop.load(own_folder, device="cpu"))
    assert "Serving without chat" in caplog.text
