"""The engine: the cache, continuous batching, queued bursts and the end of the context."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import zip_longest

import pytest
import torch

import hotloop
from hotloop.inference.decoder import Decoder
from hotloop.inference.options import Sampling
from hotloop.inference.request import Piece
from hotloop.ops.twin import TwinOps
from support import write_model

PROMPTS = ["a", "The quick brown fox jumps over a lazy do", "", "héllo", "x" * 45, "a b c d e f g h", "Once", "?" * 30]
SAMPLED = {"max_tokens": 21, "seed": 3, "temperature": 1.0}


@pytest.fixture(params=[1, 16], ids=["single steps", "bursts"])
def burst(request, monkeypatch):
    """Fixed shapes bring what a GPU has: padding, and bursts that are queued before the last one is read."""
    monkeypatch.setattr(TwinOps, "fixed_shapes", request.param > 1)
    return request.param


@pytest.fixture
def narrow(folder, burst):
    return hotloop.load(folder, device="cpu", slots=3)


@pytest.fixture(scope="module")
def alone(model):
    """In single steps: a fixture of wider scope is made before `burst`."""
    return [model.complete([prompt], **SAMPLED)[0] for prompt in PROMPTS]


@pytest.fixture
def decoded(monkeypatch):
    """The number of texts and of steps in each burst."""
    seen, decode = [], Decoder.decode

    def watched(self, seated, steps):
        seen.append((len(seated), steps))
        return decode(self, seated, steps)

    monkeypatch.setattr(Decoder, "decode", watched)
    return seen


def test_cached_decoding_equals_the_full_forward(narrow, forward):
    prompts = [narrow.ids(prompt) for prompt in PROMPTS]
    pieces = [[] for _ in prompts]
    busy = narrow.step(narrow.requests(prompts, Sampling(**SAMPLED), lambda i, piece: pieces[i].append(piece), top=2))
    while busy:
        busy = narrow.step()
    for prompt, whole in zip(prompts, map(Piece.joined, pieces), strict=True):
        picked = whole.tokens + [narrow.tokenizer.end_of_text] * (whole.finish_reason == "stop")
        expected = forward(prompt + picked[:-1])[len(prompt) - 1 :]
        own = expected[range(len(picked)), picked]
        assert [each.logprob for each in whole.likelihoods] == pytest.approx(own.tolist(), abs=1e-5)
        assert [[token for token, _ in each.top] for each in whole.likelihoods] == expected.topk(2).indices.tolist()


def test_greedy_text_does_not_depend_on_its_neighbours(narrow, forward):
    short_and_long = PROMPTS[:2]
    together = narrow.complete(short_and_long, temperature=0, max_tokens=9)
    for prompt, whole in zip(short_and_long, together, strict=True):
        ids = narrow.ids(prompt)
        assert [whole] == narrow.complete([prompt], temperature=0, max_tokens=9)
        assert whole.tokens == forward(ids + whole.tokens[:-1])[-9:].argmax(1).tolist()


def test_more_prompts_than_slots_give_what_each_gives_alone(alone, narrow, burst, decoded):
    narrow.warm_up()
    assert narrow.complete(PROMPTS, **SAMPLED) == alone
    assert tuple(map(max, zip(*decoded, strict=True))) == (3, burst)


def test_stops_end_texts_inside_a_burst_and_free_their_slots(alone, narrow):
    stops = [next(filter(str.isascii, whole.text[5:])) for whole in (alone[0], alone[3])]
    stopped = narrow.complete(PROMPTS, **SAMPLED, stop=stops)
    for whole, cut in zip(alone, stopped, strict=True):
        found = [whole.text.index(stop) for stop in stops if stop in whole.text]
        assert cut.text == whole.text[: min(found, default=None)]
        assert cut.tokens == whole.tokens[: len(cut.tokens)]
        assert cut.finish_reason == ("stop" if found else whole.finish_reason)


def test_interleaved_streams_keep_to_their_own_texts(alone, narrow):
    rounds = list(zip_longest(*(narrow.stream(prompt, **SAMPLED) for prompt in PROMPTS), fillvalue=""))
    assert ["".join(chunks) for chunks in zip(*rounds, strict=True)] == [whole.text for whole in alone]


def test_threads_share_a_model(alone, narrow):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: narrow.generate(prompt, **SAMPLED), PROMPTS)) == [x.text for x in alone]


def test_abandoned_stream_frees_its_slot(alone, folder, burst, decoded):
    model = hotloop.load(folder, device="cpu", slots=1)
    stream = model.stream("a", **SAMPLED | {"max_tokens": 48})
    assert alone[0].text.startswith(next(stream))
    stream.close()
    decoded.clear()
    assert not model.step()
    assert decoded == []
    assert model.complete(PROMPTS[3:4], **SAMPLED) == alone[3:4]


def test_interrupted_call_fails_its_neighbours_and_leaves_the_model_usable(alone, narrow, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    neighbour = narrow.pieces(["a"], Sampling(**SAMPLED))
    next(neighbour)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Decoder, "decode", interrupt)
        narrow.generate(PROMPTS, **SAMPLED)
    with pytest.raises(hotloop.DeviceError, match="cut short"):
        list(neighbour)
    assert narrow.complete(PROMPTS, **SAMPLED) == alone


def test_generating_ends_with_a_reason_where_the_context_does(tmp_path, config, burst):
    model = hotloop.load(write_model(tmp_path, replace(config, layers=1, context=1024)), device="cpu", slots=2)
    wholes = model.complete(["a" * length for length in (0, 1023, 1024)], temperature=0, max_tokens=10)
    assert [(len(x.tokens), x.finish_reason) for x in wholes] == [(10, "length"), (2, "length"), (1, "length")]
    with pytest.raises(hotloop.UserError, match="context is 1,024 tokens, and the prompt has 1,025"):
        model.stream("a" * 1025, max_tokens=10)


def test_nothing_asked_for_gives_nothing(model):
    assert model.generate([]) == []
    assert model.complete(["a"], max_tokens=0) == [Piece(finish_reason="length")]


@pytest.mark.parametrize(
    ("prompt", "cause"),
    [
        (None, "not NoneType"),
        (b"bytes", "not bytes"),
        ([1, 2], r"\[\[1, 2\]\]"),
        ([[1, 257]], "from 0 to 256"),
        ([[-1]], "from 0 to 256"),
        ("a\udcff", "U\\+DCFF"),
        ("a" * 20000, "far more"),
        (["a", "b" * 49], "Prompt 2: .* has 49"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_bad_prompt_is_refused(model, prompt, cause):
    with pytest.raises(hotloop.UserError, match=cause):
        model.generate(prompt)


def test_calls_work_inside_inference_mode_and_after_it(model, folder, text_file):
    def results(each):
        return each.complete(PROMPTS[:2], **SAMPLED), each.score(["a"], ["bc"]), each.evaluate(text_file, limit=2)

    expected, loaded_outside = results(model), hotloop.load(folder, device="cpu")
    with torch.inference_mode():
        loaded_inside = hotloop.load(folder, device="cpu")
        assert results(loaded_inside) == results(loaded_outside) == expected
        assert next(loaded_inside.stream("a", **SAMPLED)) and torch.is_inference_mode_enabled()
    assert results(loaded_inside) == results(loaded_outside) == expected
    assert torch.is_grad_enabled()
