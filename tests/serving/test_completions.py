"""The openai client against a real process. Its types are generated from the API's published schema."""

from functools import partial

import openai
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from openai.types import Completion, Model

from benchmarks.serving import events, from_clients, mixed_requests, post
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.inference.request import Likelihood, Piece
from hotloop.inference.text import TextStream
from hotloop.serving.logprobs import Spelling, Transcript

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")  # as OpenAI regards this endpoint


@pytest.fixture
def complete(client):
    return partial(client.completions.create, model="tiny")


def exact_logprobs(reference, ids):
    with torch.no_grad():
        return reference[0](torch.tensor([ids])).logits[0].log_softmax(1)


def test_answer_fits_the_schema_and_equals_the_library(client, model):
    raw = client.completions.with_raw_response.create(model="tiny", prompt="Once", seed=3, top_p=0.9, logprobs=1)
    answer = Completion.model_validate_json(raw.text, strict=True, extra="forbid")
    (expected,) = model.complete(["Once"], raw=True, max_tokens=16, temperature=1, top_p=0.9, seed=3)
    assert [(choice.text, choice.finish_reason) for choice in answer.choices] == [(expected.text, "length")]
    assert answer.usage.to_dict() == {"prompt_tokens": 4, "completion_tokens": 16, "total_tokens": 20}


def test_each_form_of_prompt(complete, model):
    texts = ["a", "some more", ""]
    ids = [model.tokenizer.encode(text) for text in texts]
    expected = model.generate(texts, raw=True, max_tokens=16, temperature=0)
    forms = [(texts, expected), (ids, expected), (ids[1], expected[1:2]), (None, expected[2:])]
    for prompt, wanted in forms:
        assert [choice.text for choice in complete(prompt=prompt, temperature=0).choices] == wanted


def test_top_k_and_tiny_temperature_are_greedy(complete):
    ways = {"temperature": 0}, {"temperature": 1e-300}, {"top_p": 0}, {"extra_body": {"top_k": 1}}
    assert len({complete(prompt="a", **way).choices[0].text for way in ways}) == 1


def test_n_gives_different_choices_that_a_seed_repeats(complete):
    first, again, other = (complete(prompt=["a", "bc"], n=3, seed=seed, echo=True) for seed in (1, 1, 2))
    assert first.choices == again.choices != other.choices
    assert [(choice.index, choice.text[0]) for choice in first.choices] == list(enumerate("aaabbb"))
    assert len({choice.text for choice in first.choices}) == 6
    assert first.usage.prompt_tokens == 3


def test_stop_is_not_part_of_the_text(complete):
    text = complete(prompt="a", seed=1, max_tokens=30).choices[0].text
    stop = next(character for character in text[5:] if character.isascii())
    (choice,) = complete(prompt="a", seed=1, max_tokens=30, stop=stop).choices
    assert (choice.text, choice.finish_reason) == (text.partition(stop)[0], "stop")


def test_stream_adds_up_to_the_whole_answer(complete):
    ask = partial(complete, prompt=["é", "b"], n=2, seed=5, max_tokens=60, echo=True, logprobs=2, stop="zz")
    whole, (*chunks, last) = ask(), ask(stream=True, stream_options={"include_usage": True})
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({chunk.id for chunk in chunks}) == 1
    for choice in whole.choices:
        own = [each for chunk in chunks for each in chunk.choices if each.index == choice.index]
        assert "".join(each.text for each in own) == choice.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [choice.finish_reason]
        for name in "tokens", "text_offset":
            assert [x for each in own for x in getattr(each.logprobs, name)] == getattr(choice.logprobs, name)


def test_stream_ends_with_done(server):
    with server.connect() as connection:
        post(connection, {"prompt": "a", "stream": True})
        response = connection.getresponse()
        assert response.headers.get_content_type() == "text/event-stream"
        assert events(response)[-1] == b"[DONE]"


@pytest.mark.parametrize("top", [0, 3])
def test_echoed_logprobs_equal_those_of_transformers(complete, model, reference, top):
    prompts = [model.tokenizer.encode("Once upon a time"[:length]) for length in range(1, 12)]
    answer = complete(prompt=prompts, max_tokens=1, temperature=0, echo=True, logprobs=top)
    for ids, choice in zip(prompts, answer.choices, strict=True):
        exact, logprobs = exact_logprobs(reference, ids), choice.logprobs
        wanted = exact[range(len(ids)), [*ids[1:], exact[-1].argmax()]].tolist()
        assert logprobs.token_logprobs == pytest.approx([None, *wanted], abs=1e-4)
        assert logprobs.text_offset == list(range(len(ids) + 1))
        assert logprobs.top_logprobs[0] is None
        for row, token, rivals in zip(exact, logprobs.tokens[1:], logprobs.top_logprobs[1:], strict=True):
            assert list(rivals.values())[:top] == pytest.approx(row.topk(top).values.tolist(), abs=1e-4)
            assert token in rivals


def test_end_of_text_has_the_last_entry_in_logprobs(complete, model, reference):
    """lm-evaluation-harness drops the last entry, which must not be that of the prompt's last token."""
    choices = complete(prompt="ab", n=128, seed=0, max_tokens=8, echo=True, logprobs=0).choices
    pieces = model.complete(["ab"] * 128, seed=0, raw=True, max_tokens=8, temperature=1)
    choice, piece = next(pair for pair in zip(choices, pieces, strict=True) if pair[1].finish_reason == "stop")
    exact = exact_logprobs(reference, model.tokenizer.encode("ab") + piece.tokens)
    assert choice.text == "ab" + piece.text
    assert choice.logprobs.tokens[2 + len(piece.tokens) :] == ["<|endoftext|>"]
    assert choice.logprobs.token_logprobs[-1] == pytest.approx(exact[-1, model.tokenizer.end_of_text].item(), abs=1e-4)


def test_prompt_alone_is_echoed(complete, model):
    answer = complete(prompt="aéb", max_tokens=0, echo=True, logprobs=0)
    (choice,), halves = answer.choices, [f"token_id:{token}" for token in model.tokenizer.encode("é")]
    assert (choice.text, choice.logprobs.tokens) == ("aéb", ["a", *halves, "b"])
    assert (choice.logprobs.text_offset, answer.usage.completion_tokens) == ([0, 1, 1, 2], 0)


def test_full_context_ends_the_text(complete):
    answer = complete(prompt="a" * 64, max_tokens=10, temperature=0)
    assert (answer.choices[0].finish_reason, answer.usage.completion_tokens) == ("length", 1)
    with pytest.raises(openai.BadRequestError, match="context is 64 tokens, and the prompt has 65"):
        complete(prompt="a" * 65)


def test_models(client):
    (card,) = client.models.list().data
    assert Model.model_validate(card.to_dict(), strict=True, extra="forbid").id == "tiny"
    assert client.models.retrieve("tiny") == card
    with pytest.raises(openai.NotFoundError, match="only the model 'tiny'"):
        client.models.retrieve("other")


def test_every_valid_request_is_answered_among_bad_and_abandoned_ones(server):
    assert set(from_clients(server, 16, mixed_requests(150, seed=0))) == {"answered", "refused", "left"}
    server.wait_until_idle()


@given(st.lists(st.sampled_from([b"a", b" ", "é".encode(), "😀".encode(), b"\xc3", b"\xa9"]), max_size=12))
def test_offsets_are_those_of_decoding_token_by_token(parts):
    tokenizer, tokens, expected = load_tokenizer("bytes", []), list(b"".join(parts)), []
    stream = TextStream(tokenizer)
    for token in tokens:
        expected.append(stream.length)
        stream.add([token])
    transcript, offsets = Transcript(Spelling(tokenizer), []), []
    for some in tokens[:3], tokens[3:]:
        transcript.add(Piece(tokens=some, likelihoods=[Likelihood(0.0, [])] * len(some)))
        offsets += transcript.take()["text_offset"]
    assert offsets == expected
