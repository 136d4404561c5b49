"""From tokens to pieces of text: characters that span tokens, stop strings and end-of-text."""

import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st

from hotloop.data.tokenizer import Tokenizer
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.inference.options import Sampling
from hotloop.inference.request import Piece, Question, Request

BYTES = load_tokenizer("bytes", [])
# Whole characters of one to four bytes, and their starts and ends.
FRAGMENTS = [
    part for ids in map(BYTES.encode, "ab é€😀\ufffd") for at in range(len(ids)) for part in (ids[: at + 1], ids[at:])
]


def pieces_of(tokens, burst=1, tokenizer=BYTES, prompt=(0,), **options):
    pieces = []
    request = Request(prompt, Sampling(max_tokens=len(tokens), **options), tokenizer, 1000, pieces.append)
    for at in range(0, len(tokens), burst):
        if not request.finished:
            request.receive(tokens[at : at + burst])
    return pieces


@settings(max_examples=200)
@given(st.lists(st.sampled_from(FRAGMENTS), min_size=1, max_size=20), st.integers(1, 8), st.sampled_from(FRAGMENTS))
def test_pieces_join_to_the_one_shot_decode(fragments, burst, prompt):
    tokens = [token for fragment in fragments for token in fragment]
    assert Piece.joined(pieces_of(tokens, burst, prompt=prompt)) == Piece(BYTES.decode(tokens), tokens, [], "length")


@settings(max_examples=100)
@given(st.text("ab😀", min_size=1), st.lists(st.text("ab😀", min_size=1, max_size=3), max_size=3), st.integers(1, 8))
def test_text_ends_before_the_first_stop_to_be_completed(text, stops, burst):
    read = next((text[:end] for end in range(len(text)) if text[:end].endswith(tuple(stops))), text)
    found = [read.index(stop) for stop in stops if stop in read]
    expected = Piece(read[: min(found, default=None)], BYTES.encode(read), [], "stop" if found else "length")
    assert Piece.joined(pieces_of(BYTES.encode(text), burst, stop=stops)) == expected


def test_text_is_held_back_only_while_it_may_be_a_stop():
    assert [piece.text for piece in pieces_of(BYTES.encode("xENxEN"), stop="END")] == ["x", "", "", "ENx", "", "EN"]


def test_a_run_of_broken_bytes_does_not_stall_the_stream():
    pieces = pieces_of(BYTES.encode("é")[1:] * 12)
    assert [piece.text for piece in pieces[4:-1]] == ["\ufffd"] * 7


@pytest.mark.parametrize("burst", [1, 8])
def test_end_of_text_ends_the_text_and_is_no_part_of_it(burst):
    whole = Piece.joined(pieces_of(BYTES.encode("ab<|endoftext|>cd"), burst, stop="bc"))
    assert whole == Piece("ab", BYTES.encode("ab"), [], "stop")


@pytest.mark.parametrize(("tokens", "texts"), [([8582, 97, 244], ["", "", "🤖"]), ([8582, 97], ["", "\ufffd"])])
def test_gpt2_emoji_comes_whole_or_as_decoding_gives_it(public_data, tokens, texts):
    tokenizer = load_tokenizer(str(public_data / "gpt2-tokenizer.json"), [])
    assert [piece.text for piece in pieces_of(tokens, tokenizer=tokenizer)] == texts
    assert "".join(texts) == tokenizer.decode(tokens)


def test_spaces_survive_a_tokenizer_that_drops_the_first():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁one": 0, "▁two": 1, "s": 2}, "s"))
    words.decoder = tokenizers.decoders.Metaspace()
    assert [piece.text for piece in pieces_of([1, 2, 0], tokenizer=Tokenizer(words.to_str()))] == [" two", "s", " one"]


def test_an_answer_starts_without_the_space_that_a_continuation_has():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}, "▁a"))
    words.decoder = tokenizers.decoders.Metaspace()
    made = (pieces_of([1, 0], tokenizer=Tokenizer(words.to_str()), prompt=ids) for ids in ([0], Question([0])))
    assert [Piece.joined(pieces).text for pieces in made] == [" b a", "b a"]
