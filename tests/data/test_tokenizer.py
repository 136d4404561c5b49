import json
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers

from hotloop.data import pieces, vocabulary
from hotloop.data.corpus import load_corpus
from hotloop.data.tokenizer import Tokenizer
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.errors import UserError

FRAGMENTS = ["the", " cat", "'s", "'", "s", " ", "  ", "\n", "\n\n", "\t", ",", ".", " .", "12", "aaaa", "é", "e\u0301"]
FRAGMENTS += ["日本", "。", "🤖", "\xa0", "\x1c", "\x85", "_", "<|endoftext|>", "<|", "New York"]
TEXT = "".join(a + b for a in FRAGMENTS for b in FRAGMENTS)


@pytest.fixture(scope="module")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "text.txt"
    path.write_text(TEXT, encoding="utf-8")
    return path


def sentencepiece_like():
    """Prefixes a space, has merges across words, an added token with a space in it, a start token, and limits."""
    backend = tokenizers.Tokenizer(models.BPE())
    backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    backend.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1)])
    backend.train_from_iterator([TEXT], trainers.BpeTrainer(vocab_size=120, special_tokens=["<s>", "</s>"]))
    backend.add_tokens(["New York"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.enable_truncation(8)
    backend.enable_padding(length=8)
    return backend


@pytest.fixture(scope="module", params=["bytes", "chars", "bpe:330", "gpt2", "sentencepiece"])
def tokenizer(request, text_file):
    if request.param == "gpt2":
        return load_tokenizer(str(request.getfixturevalue("public_data") / "gpt2-tokenizer.json"), [])
    if request.param == "sentencepiece":
        return Tokenizer(sentencepiece_like().to_str())
    return load_tokenizer(request.param, [text_file])


def test_transformers_and_hotloop_load_the_same_tokenizer_from_its_files(tokenizer, tmp_path):
    from transformers import AutoTokenizer

    for name, contents in {**tokenizer.files(), "config.json": '{"model_type": "gpt2"}'}.items():
        (tmp_path / name).write_text(contents, encoding="utf-8")
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    ids = tokenizer.encode(TEXT)
    assert theirs(TEXT).input_ids == ids == load_tokenizer(str(tmp_path), []).encode(TEXT)
    assert theirs.decode(ids) == tokenizer.decode(ids) == TEXT
    assert (len(theirs), theirs.eos_token_id) == (tokenizer.size, tokenizer.end_of_text)


def encode_in_pieces(text, block, tokenizer):
    cut = list(pieces.cut((text[i : i + block] for i in range(0, len(text), block)), tokenizer))
    return [token for piece in cut for token in tokenizer.encode(piece.text)[piece.repeated :]], len(cut)


@settings(max_examples=20)
@given(random=st.randoms(use_true_random=True), block=st.integers(257, 400))
def test_cutting_a_text_never_changes_its_ids(tokenizer, random, block):
    fragments = random.sample(FRAGMENTS, random.randint(1, 12))
    text = "".join(random.choices(fragments, k=2000))
    assert encode_in_pieces(text, block, tokenizer)[0] == tokenizer.encode(text)


def test_ordinary_text_is_cut_in_every_block(tokenizer):
    assert encode_in_pieces("the cat's.\n" * 1000, 1000, tokenizer)[1] == 11


def test_text_without_words_is_cut_where_no_token_spans_characters():
    assert encode_in_pieces("ACGT" * 1000, 1000, load_tokenizer("bytes", [])) == (list(b"ACGT" * 1000), 4)


@given(st.text())
def test_bytes_are_their_own_ids(text):
    assert load_tokenizer("bytes", []).encode(text) == list(text.encode())


def test_a_marker_in_the_text_is_end_of_text():
    assert load_tokenizer("bytes", []).encode("a<|endoftext|>b") == [97, 256, 98]


def test_shakespeare_has_its_known_counts(public_data):
    files = [public_data / "tinyshakespeare.txt"]
    characters = load_tokenizer("chars", files)
    assert (characters.size, characters.end_of_text, characters.encode("\n !z")) == (65, None, [0, 1, 2, 64])
    gpt2 = load_tokenizer(str(public_data / "gpt2-tokenizer.json"), [])
    corpus = load_corpus(files, gpt2)
    assert (gpt2.size, gpt2.end_of_text, len(corpus)) == (50257, 50256, 338_025)
    assert corpus.read(0, len(corpus)).tolist() == gpt2.encode(files[0].read_text())


def test_bpe_has_the_size_asked_for_and_is_the_same_every_time(text_file, tmp_path):
    first = load_tokenizer("bpe:300", [text_file])
    second = load_tokenizer("bpe:300", [shutil.copy(text_file, tmp_path / "copy.txt")])
    assert (first.size, first.end_of_text) == (300, 299)
    assert first.files() == second.files()
    assert first.decode(first.encode("unseen: Ω")) == "unseen: Ω"


def test_bpe_says_when_the_text_is_too_small(text_file, caplog):
    assert load_tokenizer("bpe:50000", [text_file]).size < 50_000
    assert "too small" in caplog.text


def test_bpe_samples_from_all_over_a_large_text(tmp_path, monkeypatch):
    monkeypatch.setattr(vocabulary, "SAMPLE_BYTES", 200)
    files = [tmp_path / f"{word}.txt" for word in ["aaa", "bbb", "ccc", "ddd"]]
    for file in files:
        file.write_text(f"{file.stem}\n" * 25)
    tokenizer = load_tokenizer("bpe:300", files)
    assert [len(tokenizer.encode(file.stem)) for file in files] == [1, 3, 1, 3]


def test_an_unknown_character_is_an_error_that_names_its_file(text_file, tmp_path):
    (other := tmp_path / "other.txt").write_text("the Ω", encoding="utf-8")
    for tokenizer in [load_tokenizer("chars", [text_file]), Tokenizer(sentencepiece_like().to_str())]:
        with pytest.raises(UserError, match=r"other\.txt.*U\+03A9"):
            load_corpus([text_file, other], tokenizer)


def test_unknown_tokens_are_counted_aloud(tmp_path, caplog):
    backend = tokenizers.Tokenizer(models.WordLevel({"?": 0, "a": 1}, unk_token="?"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    (file := tmp_path / "a.txt").write_text("a b c")
    assert load_corpus([file], Tokenizer(backend.to_str())).read(0, 3).tolist() == [1, 0, 0]
    assert "stands for 2 parts" in caplog.text


@pytest.mark.parametrize(
    ("spec", "cause"),
    [
        *[(spec, "from 257") for spec in ["bpe", "bpe:", "bpe:many", "bpe:256", "bpe:99999999999"]],
        *[(spec, "learnt from text") for spec in ["chars", "bpe:300"]],
        *[(spec, "no tokenizer.json") for spec in ["", "folder", "./missing", "missing.json"]],
        ("broken.json", "not a valid"),
    ],
)
def test_a_bad_spec_is_explained(spec, cause, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder").mkdir()
    (tmp_path / "broken.json").write_text(json.dumps({"a": 0}))
    with pytest.raises(UserError, match=cause):
        load_tokenizer(spec, [tmp_path / "train.bin"])


def test_offline_a_name_loads_from_the_hub_cache_or_suggests_others_and_torch_is_never_imported(tmp_path):
    repository = tmp_path / "models--openai-community--gpt2"
    (snapshot := repository / "snapshots" / ("0" * 40)).mkdir(parents=True)
    (snapshot / "tokenizer.json").write_text(vocabulary.byte_vocabulary(), encoding="utf-8")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(snapshot.name)
    script = (
        "import sys, hotloop.data.batches; from hotloop.data.tokenizer_sources import load_tokenizer;"
        "print(load_tokenizer('gpt2', []).size, 'torch' in sys.modules); load_tokenizer('not/cached', [])"
    )
    environment = {**os.environ, "HF_HUB_CACHE": str(tmp_path), "HF_HUB_OFFLINE": "1"}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert result.stdout == "257 False\n"
    assert "UserError: Cannot fetch" in result.stderr
    assert "bpe:N" in result.stderr


def test_bytes_are_counted_as_in_the_text(tokenizer):
    text = TEXT if tokenizer.end_of_text is None else TEXT.replace(tokenizer.decode([tokenizer.end_of_text]), "")
    assert tokenizer.count_bytes(np.array(tokenizer.encode(TEXT))) == len(text.encode())


@pytest.mark.parametrize("listed", ["added_tokens.json", "tokenizer_config.json"])
def test_folder_of_vocabulary_and_merges_is_read_as_in_transformers(text_file, tmp_path, listed):
    from transformers import AutoTokenizer

    tokenizers.Tokenizer.from_str(load_tokenizer("bpe:330", [text_file]).definition).model.save(str(tmp_path))
    added = {"<|endoftext|>": 329, "New York": 330, "<pad>": 331}
    files = {"config.json": {"model_type": "gpt2"}, "tokenizer_config.json": {"pad_token": "<pad>"}}
    if listed == "added_tokens.json":
        files[listed] = added
    else:
        files[listed]["added_tokens_decoder"] = {token: {"content": text} for text, token in added.items()}
    for name, fields in files.items():
        (tmp_path / name).write_text(json.dumps(fields))
    ours, theirs = load_tokenizer(str(tmp_path), []), AutoTokenizer.from_pretrained(tmp_path)
    assert ours.encode(TEXT + "<pad>") == theirs.encode(TEXT + "<pad>")
    assert (ours.size, ours.end_of_text, ours.special_tokens["pad_token"]) == (332, 329, "<pad>")
