import io
import logging
import os

import numpy as np
import pytest
import tokenizers
from hypothesis import given
from hypothesis import strategies as st

from hotloop.data import encoding
from hotloop.data.corpus import Corpus, load_corpus
from hotloop.data.encoding import encode_each
from hotloop.data.tokenizer import Tokenizer
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.errors import UserError

BYTES = load_tokenizer("bytes", [])


def ids(corpus):
    return corpus.read(0, len(corpus)).tolist()


def bare(tokens, dtype="<u2"):
    return np.array(tokens, dtype).tobytes()


def shard(tokens, magic=20240520, version=1, dtype="<u2"):
    return bare([magic, version, len(tokens)] + [0] * 253, "<i4") + bare(tokens, dtype)


def npy(tokens, dtype):
    buffer = io.BytesIO()
    np.save(buffer, np.array(tokens, dtype))
    return buffer.getvalue()


@given(st.lists(st.integers(0, 5), max_size=6), st.data())
def test_reading_and_splitting_see_one_sequence(lengths, data):
    total = sum(lengths)
    corpus = Corpus(np.split(np.arange(total, dtype=np.uint16), np.cumsum(lengths, dtype=int)))
    start = data.draw(st.integers(0, total))
    stop = data.draw(st.integers(start, total))
    assert corpus.read(start, stop).tolist() == list(range(start, stop))
    assert [ids(part) for part in corpus.split(stop)] == [list(range(stop)), list(range(stop, total))]
    with pytest.raises(IndexError):
        corpus.read(start, total + 1)


def test_documents_are_separated_across_batches(write, monkeypatch):
    monkeypatch.setattr(encoding, "BATCH_TEXTS", 2)
    long = b"some words\n" * 20_000
    files = [write("a.txt", b"a"), write("b.txt", long), write("c.txt", b"c"), write("d.txt", b"d")]
    assert ids(load_corpus(files, BYTES)) == [97, 256, *long, 256, 99, 256, 100]


def test_without_end_of_text_documents_are_joined(write):
    files = [write("a.txt", b"ab"), write("b.txt", b"ca")]
    assert ids(load_corpus(files, load_tokenizer("chars", files))) == [0, 1, 2, 0]


def test_markers_are_counted_and_no_bar_is_drawn_off_a_terminal(write, caplog, capsys):
    caplog.set_level(logging.INFO, "hotloop")
    load_corpus([write("a.txt", b"a<|endoftext|>b<|endoftext|>"), write("b.txt", b"b")], BYTES)
    assert "token: 2." in caplog.text
    assert "Tokenising" not in capsys.readouterr().err


def test_the_cache_is_used_until_the_text_or_the_tokenizer_changes(write, monkeypatch):
    file = write("a.txt", b"ab")
    assert ids(load_corpus([file], BYTES)) == [97, 98]
    with monkeypatch.context() as patch:
        patch.delattr(Tokenizer, "encode_batch")
        assert ids(load_corpus([file], BYTES)) == [97, 98]
    assert ids(load_corpus([file], load_tokenizer("chars", [file]))) == [0, 1]
    write("a.txt", b"cd")
    os.utime(file, (1, 1))  # a coarse clock may not have moved since the first write
    assert ids(load_corpus([file], BYTES)) == [99, 100]
    assert load_tokenizer("chars", [file]).decode([0, 1]) == "cd"


def test_a_failure_leaves_nothing_in_the_cache(write, tmp_path, monkeypatch):
    monkeypatch.setenv("HOTLOOP_CACHE", str(tmp_path / "cache"))
    with pytest.raises(UserError, match="UTF-8"):
        load_corpus([write("a.txt", b"a\xff")], BYTES)
    assert list(tmp_path.glob("cache/*/*")) == []


def test_a_cache_that_cannot_be_written_is_explained(write, monkeypatch):
    file = write("a.txt", b"ab")
    monkeypatch.setenv("HOTLOOP_CACHE", str(file))
    with pytest.raises(UserError, match="HOTLOOP_CACHE"):
        load_corpus([file], BYTES)


def test_ids_beyond_16_bits(write):
    tokenizer = Tokenizer(tokenizers.Tokenizer(tokenizers.models.BPE({"a": 1, "b": 70_000}, [])).to_str())
    assert ids(load_corpus([write("a.txt", b"ab")], tokenizer)) == [1, 70_000]
    assert ids(load_corpus([write("a.bin", shard([70_000], 20240801, 7, "<u4"))], tokenizer)) == [70_000]


def test_token_files_of_every_kind_are_joined_as_they_are(write):
    files = [
        write("bare.bin", bare([1])),
        write("gpt2.bin", shard([2, 256])),
        write("none.bin", shard([])),
        write("llama.bin", shard([3], 20240801, 7, "<u4")),
        write("flat.npy", npy([4], ">u8")),
        write("rows.npy", npy([[5, 6], [7, 8]], "i8")),
    ]
    assert ids(load_corpus(files, BYTES)) == [1, 2, 256, 3, 4, 5, 6, 7, 8]


def test_text_and_tokens_mix_with_a_warning(write, caplog):
    assert ids(load_corpus([write("a.txt", b"a"), write("b.bin", bare([1]))], BYTES)) == [97, 256, 1]
    assert "mixes" in caplog.text


BAD_FILES = {
    "odd.bin": (b"\1\0\1", "odd number"),
    "high.bin": (bare([1, 257]), "id 257"),
    "wide.bin": (bare(range(200), "<u4"), "32- or 64-bit"),
    "wider.bin": (bare(range(200), "<i8"), "32- or 64-bit"),
    "pointer.bin": (b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    "short.bin": (shard([1, 2])[:-2], "header promises"),
    "header.bin": (shard([1, 2])[:100], "header promises"),
    "long.bin": (shard([1, 2]) + b"\0\0", "header promises"),
    "version.bin": (shard([1], version=2), "version 2"),
    "weights.bin": (shard([1], magic=20240326), "llm.c model"),
    "negative.npy": (npy([1, -100], "i4"), "id -100"),
    "float.npy": (npy([1], "f4"), "float32"),
    "objects.npy": (npy([1, None], object), "not a whole .npy"),
    "short.npy": (npy([1, 2], "u2")[:-1], "not a whole .npy"),
    "text.npy": (b"hello", "not a whole .npy"),
}


@pytest.mark.parametrize("name", BAD_FILES)
def test_a_bad_token_file_is_explained(write, name):
    contents, cause = BAD_FILES[name]
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        load_corpus([write(name, contents)], BYTES)


def test_of_many_texts_an_unknown_character_is_refused_in_its_turn(write):
    encoded = encode_each(["ab", "ba", "c"], load_tokenizer("chars", [write("a.txt", b"ab")]))
    assert [next(encoded), next(encoded)] == [[0, 1], [1, 0]]
    with pytest.raises(UserError, match="no token for 'c'"):
        next(encoded)


def test_unknown_character_where_a_long_file_is_cut_names_the_file(write):
    tokenizer = load_tokenizer("chars", [write("known.txt", b"a b")])
    with pytest.raises(UserError, match=r"long\.txt: The tokenizer has no token for '2'"):
        load_corpus([write("long.txt", b"a 2 " * 400_000)], tokenizer)
