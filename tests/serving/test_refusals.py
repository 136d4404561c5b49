import json

import pytest
from openai.types import ErrorObject
from openai.types.chat import completion_create_params as chat_params
from openai.types.completion_create_params import CompletionCreateParamsStreaming

from hotloop.serving.schema import ChatBody, CompletionBody

COMPLETIONS, CHAT = "/v1/completions", "/v1/chat/completions"
LEAST = {COMPLETIONS: {"prompt": "a"}, CHAT: {"messages": [{"role": "user", "content": "a"}]}}


@pytest.fixture
def ask(server):
    """The status, and the error if there is one."""

    def ask(body, path=COMPLETIONS, method="POST", **headers):
        raw = json.dumps(LEAST[path] | body) if isinstance(body, dict) else body
        headers = {"content-type": "application/json"} | {name.replace("_", "-"): x for name, x in headers.items()}
        with server.connect() as connection:
            connection.request(method, path, raw, headers)
            response = connection.getresponse()
            error = json.load(response).get("error")
        return response.status, error and ErrorObject.model_validate(error, strict=True, extra="forbid")

    return ask


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        *(
            (COMPLETIONS, {name: value}, name)
            for name, values in {
                "prompt": [5, {}, [], [257], [-1], [1, "a"], [True], [1.0], [None], ["a"] * 129, "a" * 100_000],
                "max_tokens": [-1, 1.5, "5", 10**30],
                "temperature": [-1, 2.5, True, 10**400],
                "top_p": [1.5],
                "n": [0, 129],
                "seed": [2**64],
                "stop": [5, ["a"] * 16],
                "logprobs": [True, 21],
                "stream_options": [{"include_usage": True}],
                "best_of": [2],
                "suffix": ["a"],
                "logit_bias": [{"1": 5}],
                "frequency_penalty": [0.5],
                "presence_penalty": [-1],
                "max_token": [5],
            }.items()
            for value in values
        ),
        (COMPLETIONS, {"stop": ""}, "stop[0]"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 65}]}, "messages"),
        (CHAT, {"messages": [{"role": "tool", "content": "a"}]}, "messages[0].role"),
        (CHAT, {"messages": [{"role": "user", "content": [{"type": "file"}]}]}, "messages[0].content[0].type"),
        (CHAT, {"response_format": {"type": "json_object"}}, "response_format"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"max_tokens": 1, "max_completion_tokens": 2}, "max_tokens"),
    ],
)
def test_bad_field_is_named(ask, path, fields, param):
    status, error = ask(fields, path)
    assert (status, error.param) == (400, param)
    assert error.message.startswith(param)


@pytest.mark.parametrize(
    ("path", "ours", "published"),
    [
        (COMPLETIONS, CompletionBody, CompletionCreateParamsStreaming),
        (CHAT, ChatBody, chat_params.CompletionCreateParamsStreaming),
    ],
)
def test_no_published_field_is_ignored_and_none_invented(ask, path, ours, published):
    names = set(published.__annotations__)
    assert {*ours.model_fields, *ours.neutral} - names == {"top_k"}
    assert ask(dict.fromkeys(names - set(LEAST[path])) | ours.neutral, path) == (200, None)
    for name in names - set(ours.model_fields):
        assert ask({name: "something"}, path)[1].param == name


@pytest.mark.parametrize(
    "raw",
    [b"", b"[]", b'{"prompt": ', b'{"prompt": "\\ud800"}', b'{"prompt": "\xff"}', b'{"top_p": NaN}', b"[" * 5000],
    ids=lambda raw: repr(raw[:20]),
)
def test_body_that_is_not_a_json_object(ask, raw):
    status, error = ask(raw)
    assert status == 400
    assert "JSON" in error.message


def test_large_body_is_refused_whether_announced_or_not(ask):
    assert ask(b"", content_length=str(2**20 + 1))[0] == 413
    assert ask(iter([b" " * 2**20, b" "]))[0] == 413


def test_unknown_path_and_method(ask):
    assert ask(b"{}", "/v1/embeddings")[0] == 404
    assert "POST /v1/chat/completions" in str(ask(b"{}", "/chat/completions"))
    assert ask(None, method="GET")[0] == 405


def test_what_a_web_page_could_send(ask):
    assert ask({}, content_type="text/plain")[0] == 415
    assert ask(None, method="OPTIONS")[0] == 405
    for host in "example.com", "localhost.example.com:80", "127.0.0.1.example.com", "a{b.example.com":
        assert ask({}, host=host)[0] == ask(None, "/v1/models", "GET", host=host)[0] == 403
    for host in "localhost", "LOCALHOST:80", "[::1]:80", "[::1]":
        assert ask({}, host=host, content_type="application/json; charset=utf-8") == (200, None)
