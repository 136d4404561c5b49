"""From rows to packed batches."""

import logging

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hotloop.data import encoding
from hotloop.data.batches import IGNORE, training_batch, validation_batches, windows_per_epoch
from hotloop.data.chat_template import render
from hotloop.data.corpus import Corpus
from hotloop.data.fields import Fields
from hotloop.data.loading import load_data
from hotloop.data.packing import pack
from hotloop.data.tokenizer import Tokenizer
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.errors import UserError

BYTES = load_tokenizer("bytes", [])
END = 256
CHATML = (
    "{% for m in messages %}{{ '<' + m.role + '>' + m.content | trim + eos_token + '\n' }}{% endfor %}"
    "{{ '<assistant>' if add_generation_prompt else '' }}"
)


@pytest.fixture(scope="module")
def gpt2(public_data):
    return load_tokenizer(str(public_data / "gpt2-tokenizer.json"), [])


def pairs(*texts):
    return [{"prompt": prompt, "completion": answer} for prompt, answer in texts]


def chat(*texts):
    return [{"role": ("user", "assistant")[at % 2], "content": text} for at, text in enumerate(texts)]


def expected(prompt, answer):
    """The inputs and targets of a pair."""
    before = list(f"User:\n{prompt}\n\nAssistant:\n".encode())
    return [*before, *answer.encode()], [*[IGNORE] * (len(before) - 1), *answer.encode(), END]


def unpacked(batches):
    """The inputs and targets of each stretch from a position 0 on, without the padding."""
    found = []
    for batch in batches:
        tokens, positions, targets = batch.array
        own = []
        for part in np.split(np.arange(len(tokens)), np.flatnonzero(positions == 0)[1:]):
            assert (positions[part] == np.arange(len(part))).all()
            if tokens[part].any() or (targets[part] != IGNORE).any():
                own.append((tokens[part].tolist(), targets[part].tolist()))
        assert (batch.count, batch.tokens) == ((targets != IGNORE).sum(), sum(len(ids) for ids, _ in own))
        found += own
    return found


def everything(examples, context):
    return sorted(unpacked(validation_batches(examples, context, 3)))


def test_each_epoch_has_every_example_once_with_loss_on_its_answer_and_its_end(write):
    texts = [("q" * (1 + at % 7), f"{at}" + "a" * (at % 23)) for at in range(60)]
    examples = load_data([write("a.jsonl", pairs(*texts))], BYTES, 128)
    wanted, count = sorted(expected(*each) for each in texts), windows_per_epoch(examples, 128)
    epochs = [unpacked([training_batch(examples, 128, count, 0, epoch)]) for epoch in range(3)]
    assert [sorted(each) for each in epochs] == [wanted] * 3 and everything(examples, 128) == wanted
    assert epochs[0] != epochs[1] != unpacked([training_batch(examples, 128, count, 1, 1)])
    assert len(examples) == sum(len(ids) for ids, _ in wanted) > 0.95 * 128 * count
    again = load_data([write("b.jsonl", pairs(*texts))], BYTES, 128)
    steps = (training_batch(again, 128, 7, 0, step, 2 * count) for step in range(count))
    assert unpacked(steps) == epochs[0] + epochs[1]


def test_fewer_examples_than_rows_still_make_batches(write):
    examples = load_data([write("a.jsonl", pairs(("q", "a")))], BYTES, 64)
    assert unpacked([training_batch(examples, 64, 8, 0, 0, total_windows=3)]) == [expected("q", "a")] * 3


@given(st.integers(1, 50).flatmap(lambda most: st.tuples(st.just(most), st.lists(st.integers(1, most)))))
def test_packing_places_each_example_once_and_no_two_windows_would_fit_in_one(case):
    context, lengths = case[0], np.array(case[1], np.int64)
    windows = pack(lengths, context)
    sizes = sorted(lengths[windows[at]].sum() for at in range(len(windows)))
    assert sorted(windows.members) == list(range(len(lengths)))
    assert all(0 < size <= context for size in sizes) and (len(sizes) < 2 or sizes[0] + sizes[1] > context)


@pytest.mark.parametrize(("name", "rows"), [("gsm8k_test.jsonl", 1319), ("instruction-data.json", 1100)])
def test_public_files_need_no_option_and_fill_their_windows(public_data, gpt2, name, rows):
    examples = load_data([public_data / name], gpt2, 1024)
    assert examples.counts == (rows, 0, 0, 0)
    assert len(examples) > 0.99 * 1024 * windows_per_epoch(examples, 1024)


def test_long_and_empty_rows_are_counted_also_from_the_cache(write, monkeypatch):
    rows = pairs(
        *[("q" * 100, "a")] * 200, *[("q", "a")] * 5, ("q", "a" * 99), ("q" * 45, "bc"), ("q", " "), (None, "a")
    )
    path = write("a.jsonl", rows)
    examples = load_data([path], BYTES, 64)
    cut = [tuple(part[:64] for part in expected(*each)) for each in (("q", "a" * 99), ("q" * 45, "bc"))]
    assert everything(examples, 64) == sorted([expected("q", "a")] * 5 + cut)
    assert str(examples.counts).startswith("7 rows kept, 2 of them cut; 202 skipped (200 with a prompt longer")
    monkeypatch.delattr(encoding, "ThreadPoolExecutor")
    assert load_data([path], BYTES, 63).counts == (6, 1, 201, 2)
    with pytest.raises(UserError, match=r"No example is left.*raise --context"):
        load_data([path], BYTES, 8)


def test_rows_that_are_all_empty_are_refused(write):
    with pytest.raises(UserError, match=r"No example is left.*1 with an empty"):
        load_data([write("a.jsonl", pairs(("q", "")))], BYTES, 64)
    with pytest.raises(UserError, match="No example is left"):
        load_data([write("b.jsonl", [{"text": ""}])], BYTES, 64, isolate=True)


def test_every_answer_of_a_chat_carries_loss_and_the_preview_shows_it(write):
    messages = [{"role": "system", "content": "S {0}"}, *chat("Q\x1b", "A", "R", "B", "unanswered")]
    examples = load_data([write("a.jsonl", [{"messages": messages}] * 3)], BYTES, 256)
    assert examples.preview(BYTES) == (
        "System:\nS {0}\n\nUser:\nQ\\x1b\n\nAssistant:\n[[A<|endoftext|>]]User:\nR\n\nAssistant:\n[[B<|endoftext|>]]"
    )
    (batch,) = validation_batches(examples, 256, 1)
    assert [token for token in batch.array[2] if token != IGNORE] == [65, END, 66, END] * 3


@pytest.mark.parametrize("template", [None, CHATML, CHATML.replace("eos_token", "''")], ids=["ours", "own", "endless"])
@pytest.mark.parametrize("answer", ["yes", "\n\n yes\n"])
def test_each_answer_follows_the_ids_that_transformers_gives_its_prompt(write, tmp_path, gpt2, template, answer):
    transformers = pytest.importorskip("transformers")
    messages = chat("Is it? ", answer, "Sure?\n", "quite")
    examples = load_data([write("a.jsonl", [{"messages": messages}])], gpt2.with_template(template), 64)
    assert template in (None, examples.template)
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_object=gpt2._backend, eos_token="<|endoftext|>")
    seen = []
    for ids, supervised in map(examples.read, range(examples.rows)):
        for start, stop in np.flatnonzero(np.diff(supervised, prepend=False, append=False)).reshape(-1, 2):
            seen.append((ids[:start].tolist(), gpt2.decode(ids[start:stop].tolist())))
    options = {"chat_template": examples.template, "add_generation_prompt": True, "return_dict": False}
    assert [ids for ids, _ in seen] == [theirs.apply_chat_template(messages[:at], **options) for at in (1, 3)]
    assert ["".join(text.split()) for _, text in seen] == ["yes<|endoftext|>", "quite<|endoftext|>"]
    assert examples.prompts(1) == [gpt2.encode(render(gpt2.with_template(examples.template), messages[:1]))]


def test_a_marker_in_a_row_is_the_token_and_is_counted_but_never_doubled(write, caplog):
    caplog.set_level(logging.INFO, "hotloop")
    examples = load_data([write("a.jsonl", pairs(("a<|endoftext|>b", "c<|endoftext|>")))], BYTES, 64)
    ((ids, targets),) = everything(examples, 64)
    assert (ids[6:9], [x for x in targets if x != IGNORE]) == ([97, END, 98], [99, END])
    assert "token: 2." in caplog.text


def test_answers_in_a_prompt_or_without_weight_carry_no_loss(write):
    first, second, *rest = messages = chat("Q", "A", "R", "B")
    rows = [{"prompt": messages[:3], "completion": messages[3:]}, {"messages": [first, second | {"weight": 0}, *rest]}]
    examples = load_data([write("a.jsonl", rows)], BYTES, 256)
    shown = "User:\nQ\n\nAssistant:\nA<|endoftext|>User:\nR\n\nAssistant:\n[[B<|endoftext|>]]"
    assert [examples.preview(BYTES, at) for at in range(examples.rows)] == [shown] * 2


@pytest.mark.parametrize("template", [None, CHATML])
def test_a_plain_marker_is_text_but_the_end_that_is_added_is_the_token(write, template):
    text, tokenizer = "a<|endoftext|>", BYTES.with_template(template)
    chats, texts = write("a.jsonl", [{"messages": chat(*[text] * 4)}]), write("b.jsonl", [{"text": text}] * 2)
    for plain, spelt in (False, [97]), (True, list(text.encode())):
        ids, supervised = load_data([chats], tokenizer.with_plain_end(plain), 256).read(0)
        assert ids[supervised].tolist() == [*spelt, END] * 2
        corpus = load_data([texts], tokenizer.with_plain_end(plain), 256)
        assert corpus.read(0, len(corpus)).tolist() == [*spelt, END, *spelt]
    assert bytes(ids[ids != END].tolist()).count(text.encode()) == 4


def test_rows_of_text_are_one_corpus_or_isolated_pieces(write):
    path = write("a.jsonl", [{"text": text} for text in ("ab<|endoftext|>", "", "cdefghi", "j")])
    corpus = load_data([path], BYTES, 3)
    assert isinstance(corpus, Corpus) and corpus.read(0, len(corpus)).tolist() == [*b"ab", END, *b"cdefghi", END, *b"j"]
    examples = load_data([path], BYTES, 3, isolate=True)
    pieces = [[*b"ab", END], [*b"cdef"], [*b"fghi"], [*b"i", END], [*b"j", END]]
    assert everything(examples, 3) == [(ids[:-1], ids[1:]) for ids in pieces]
    assert (examples.counts, examples.template, examples.prompts(2)) == ((3, 1, 0, 0), None, [])
    assert isinstance(load_data([write("a.txt", b"abc")], BYTES, 3, isolate=True), Corpus)


def test_chunking_never_changes_the_ids_of_rows(write, gpt2, text_file, monkeypatch):
    text = text_file.read_text(encoding="utf-8")
    texts = [text[:50], text * 12, text[50:900]]
    monkeypatch.setattr(encoding, "BATCH_CHARACTERS", 100)
    corpus = load_data([write("a.jsonl", [{"text": text} for text in texts])], gpt2, 64)
    assert corpus.read(0, len(corpus)).tolist() == gpt2.encode("<|endoftext|>".join(texts))
    rows = pairs(*((text[at : at + 40], text[at : at + 70]) for at in range(0, 900, 30)))
    in_pieces = load_data([write("b.jsonl", rows)], gpt2, 64).fingerprint()
    monkeypatch.undo()
    assert load_data([write("c.jsonl", rows)], gpt2, 64).fingerprint() == in_pieces


def test_the_held_out_examples_are_whole_and_always_the_same(write):
    examples = load_data([write("a.jsonl", pairs(*((f"q{at}", "a" * at) for at in range(1, 31))))], BYTES, 64)
    rest, held = examples.hold_out(5)
    assert held.rows == 5 and sorted(everything(rest, 64) + everything(held, 64)) == everything(examples, 64)
    assert examples.hold_out(5)[1].fingerprint() == held.fingerprint() != examples.hold_out(6)[1].fingerprint()
    assert everything(held, 64) != everything(examples, 64)[:5]


def test_a_validation_row_longer_than_the_context_is_cut_like_any_other(write):
    examples = load_data([write("val.jsonl", pairs(("q", "a" * 200)))], BYTES, 32)
    assert everything(examples, 32) == [tuple(part[:32] for part in expected("q", "a" * 200))]


def test_the_cache_notices_other_fields_and_another_template(write):
    path = write("a.jsonl", pairs(("q", "a")))
    loads = [(BYTES, Fields()), (BYTES, Fields(None, "completion", "prompt")), (BYTES.with_template(CHATML), Fields())]
    assert len({load_data([path], tokenizer, 64, fields).fingerprint() for tokenizer, fields in loads}) == 3


def test_ids_beyond_16_bits(write):
    tokenizer = Tokenizer(BYTES.definition.replace('"a": 97', '"a": 70000'))
    ids, supervised = load_data([write("a.jsonl", pairs(("q", "a")))], tokenizer, 64).read(0)
    assert ids[supervised].tolist() == [70_000, tokenizer.end_of_text]


@pytest.mark.parametrize("end", ["[SEP]", "<|endoftext|>"])
def test_a_tokenizer_without_end_of_text_can_be_given_one(write, end):
    tokenizer = load_tokenizer("chars", [write("a.txt", b"User:\nAssistant")]).with_tokens([end])
    assert load_data([write("a.jsonl", pairs(("s", "a")))], tokenizer, 64).preview(tokenizer).endswith(f"[[a{end}]]")


def test_what_cannot_make_examples_is_explained(write):
    rows, text = write("a.jsonl", pairs(("q", "a"))), write("README.md", b"qa")
    mixed = write("b.jsonl", [*pairs(("q", "a")), {"text": "t"}])
    for files, tokenizer, fields, cause in [
        ([rows], load_tokenizer("chars", [text]), Fields(), "need an end-of-text"),
        ([rows, text], BYTES, Fields(), "a.jsonl holds examples, but .*README.md holds plain text"),
        ([mixed], BYTES, Fields(), "line 2: this row is plain text"),
        ([text], BYTES, Fields("body"), "has no rows"),
        ([rows], BYTES.with_template("{{ messages | length }}"), Fields(), "line 1: .*answer after its prompt"),
        ([write("c.jsonl", [{"messages": chat(*"ab" * 501)}])], BYTES, Fields(), "limit is 1,000"),
        ([write("d.jsonl", [{"messages": [{"role": "assistant", "tool_calls": [{}]}]}])], BYTES, Fields(), "tool call"),
    ]:
        with pytest.raises(UserError, match=cause):
            load_data(files, tokenizer, 64, fields)
