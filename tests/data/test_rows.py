"""From files of rows to documents and conversations."""

import gzip
import importlib
import json
import sys
from pathlib import Path

import duckdb
import pytest

from hotloop.data import rows
from hotloop.data.fields import BY_NAME, Fields, read_contents, read_texts
from hotloop.data.loading import load_data
from hotloop.data.sources import find_files
from hotloop.data.tokenizer_sources import load_tokenizer
from hotloop.errors import UserError

zstd = importlib.import_module("compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd")

PAIRS = [("Sodium, in short?", "NA"), ("Two\nlines", 'Zoë said "no"; fine'), ("# Bond", "007"), ("When?", "2020-01-02")]
ROWS = [{"prompt": prompt, "completion": answer} for prompt, answer in PAIRS]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS).encode()
CLEAN = (
    'prompt,completion\n"Sodium, in short?",NA\n"Two\nlines","Zoë said ""no""; fine"\n# Bond,007\nWhen?,2020-01-02\n'
)
SPREADSHEET = (
    '\ufeff"Questions,\r\nspring term";;\r\n;;\r\nPrompt;COMPLETION ;\r\nSodium, in short?;NA;\r\n\r\n'
    '"Two\r\nlines";"Zoë said ""no""; fine";\r\n;;\r\n  \r\n# Bond;007;\r\nWhen?;2020-01-02\n'
)
SAME = {
    "a.jsonl": LINES,
    "a.NDJSON": b"\xef\xbb\xbf" + LINES.replace(b"\n", b"\r\n\r\n").replace(b"prompt", b"Prompt"),
    "a.jsonl.gz": gzip.compress(LINES),
    "a.jsonl.zst": zstd.compress(LINES),
    "lines.json": LINES,
    "array.json": json.dumps(ROWS, indent=2).encode(),
    "field.json.gz": gzip.compress(json.dumps({"version": 1, "tags": ["a"], "data": ROWS}).encode()),
    "array.jsonl": json.dumps(ROWS).encode(),
    "pandas.json": json.dumps({name: dict(enumerate(row[name] for row in ROWS)) for name in ROWS[0]}).encode(),
    "a.csv": CLEAN.encode(),
    "a.csv.zst": zstd.compress(CLEAN.encode()),
    "sheet.csv": SPREADSHEET.encode(),
    "a.tsv": SPREADSHEET.replace(";", "\t").replace("\t fine", "; fine").encode(),
}


def contents(path, fields=BY_NAME):
    return [each for _, each in read_contents(find_files([path]), fields)]


def pair(prompt, answer):
    return [("user", prompt), ("assistant", answer)]


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_same_rows(write, name):
    assert contents(write(name, SAME[name])) == [pair(*each) for each in PAIRS]


def test_a_spreadsheet_gives_the_tokens_of_its_clean_twin(write):
    tokenizer = load_tokenizer("bytes", [])
    clean, saved = (load_data([write(name, SAME[name])], tokenizer, 64) for name in ("a.csv", "sheet.csv"))
    assert (saved.fingerprint(), saved.counts) == (clean.fingerprint(), (4, 0, 0, 0))


def test_parquet_with_nested_and_other_columns(tmp_path):
    turns = "[{role: 'user', content: 'Q' || range}, {role: 'assistant', content: 'é'}]"
    duckdb.sql(f"SELECT {turns} AS Messages, now() AS made FROM range(3)").write_parquet(str(tmp_path / "a.parquet"))
    assert contents(tmp_path / "a.parquet") == [pair(f"Q{at}", "é") for at in range(3)]


def test_parquet_text_that_is_stored_as_bytes(tmp_path):
    duckdb.sql(r"SELECT encode('é') AS text, '\xFF'::BLOB AS image").write_parquet(str(tmp_path / "a.parquet"))
    assert contents(tmp_path / "a.parquet") == ["é"]


def test_one_column_is_never_split(write):
    assert contents(write("a.csv", b'text\na;b|c\n"d,e"\nf, g\n')) == ["a;b|c", "d,e", "f, g"]


@pytest.mark.parametrize("name", ["a[1].json", "*.json", "a?.json", "it's'); --.json", "text=x/a1.json", "s3:a.json"])
def test_a_name_is_only_a_name(write, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    write("a1.json", [{"text": "another file"}])
    write(name, [{"text": "this file"}])
    assert contents(Path(name)) == ["this file"]


def test_duckdb_fetches_no_extension():
    settings = "SELECT current_setting('autoinstall_known_extensions'), current_setting('autoload_known_extensions')"
    assert rows._duckdb()[0].cursor().sql(settings).fetchall() == [(False, False)]


CHAT = [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}]


@pytest.mark.parametrize(
    ("row", "fields", "expected"),
    [
        ({"Text": "T", "id": 1}, {}, "T"),
        ({"question": "Q", "answer": 1.50}, {}, pair("Q", "1.5")),
        ({"question": "Q", "answer": float("nan")}, {}, pair("Q", "")),
        ({"instruction": "Q", "input": "I", "output": "A", "text": "T"}, {}, pair("Q\n\nI", "A")),
        ({"instruction": "Q", "input": None, "output": "A"}, {}, pair("Q", "A")),
        ({"input": "Q", "output": True}, {}, pair("Q", "true")),
        ({"system": "S", "prompt": "Q", "response": "A"}, {}, [("system", "S"), *pair("Q", "A")]),
        ({"messages": CHAT, "prompt": "Q"}, {}, pair("Q", "A")),
        ({"messages": json.dumps(CHAT)}, {}, pair("Q", "A")),
        ({"prompt": CHAT[:1], "completion": CHAT[1:]}, {}, pair("Q", "A")),
        ({"messages": [{"Role": "User", "content": [{"type": "text", "text": "Q"}]}, CHAT[1]]}, {}, pair("Q", "A")),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]}, {}, pair("Q", "A")),
        ({"EN": "Q", "fr": "A", "messages": CHAT[:1]}, {"prompt": "en", "completion": "FR"}, pair("Q", "A")),
        ({"input": "Q", "prompt": "A"}, {"prompt": "input", "completion": "prompt"}, pair("Q", "A")),
        ({"text": "Q", "answer": "A"}, {"prompt": "text"}, pair("Q", "A")),
        ({"question": "Q", "answer": "A"}, {"text": "answer"}, "A"),
        ({"chosen": CHAT}, {"text": "chosen"}, pair("Q", "A")),
    ],
    ids=str,
)
def test_fields_are_found_by_name_or_by_option(write, row, fields, expected):
    assert contents(write("a.jsonl", [row]), Fields(**fields)) == [expected]


GOOD = b'{"text": "a"}\n'
BAD = {
    "syntax.jsonl": (GOOD + b"\n" + GOOD[:-3] + b"\n" + GOOD, "line 3: this is not a JSON object"),
    "late.jsonl": (GOOD * 5000 + b"\n[1]\n", "line 5002: this is not a JSON object"),
    "twice.jsonl": (GOOD + GOOD[:-1] + GOOD, "line 2: this is not a JSON object"),
    "half-emoji.jsonl": (rb'{"text": "\ud83d\ude00"}' + b"\n" + rb'{"text": "\uDE00"}', "line 2: .*valid text"),
    "latin.jsonl": (GOOD * 5000 + b'{"text": "\xe9"}', "line 5001: this is not UTF-8"),
    "nested.jsonl": (GOOD + b'{"text": {"a": 1}}', "line 2: 'text' holds a list or an object"),
    "two.jsonl": (b'{"prompt": 1, "question": 2, "answer": 3}', "'prompt', 'question', 'answer'.\n.*--prompt-field"),
    "half.jsonl": (b'{"text": 1, "answer": 3}', "line 1: it is not clear"),
    "role.jsonl": (b'{"messages": [{"role": "tool", "content": "a"}]}', "line 1: the role 'tool'"),
    "turns.jsonl": (b'{"messages": ["a"]}', "line 1: 'messages' must be a list of objects"),
    "sum.jsonl.gz": (gzip.compress(GOOD * 9000)[:-8] + bytes(8), "cannot be"),
    "cut.jsonl.zst": (zstd.compress(GOOD * 9000) + zstd.compress(GOOD)[:-20], "cannot be"),
    "sum.json.gz": (gzip.compress(GOOD * 9000)[:-8] + bytes(8), "cannot be"),
    "cut.json.zst": (zstd.compress(GOOD * 9000) + zstd.compress(GOOD)[:-20], "cannot be"),
    "syntax.json": (b'[{"text": "a"},\n\n{"text": }]', "line 3: this is not valid JSON"),
    "cut.json": (b'[{"text": "a"},\n', "line 2: this is not valid JSON"),
    "two.json": (b'{"train": [{"text": "a"}], "test": [{"text": "b"}]}', "rows under train and test"),
    "none.json": (b"[]", "has no rows"),
    "more.csv": (b'Title\nprompt,answer\n"a\nb",c\n\nd,e,f\n', "line 6: .*header has 2 cells, and the row 3"),
    "fewer.csv": (b"prompt,answer\na,b\nc\n", "line 3: .*and the row 1"),
    "open.csv": (b'prompt,answer\na,"b\nc,d\n', "line 2: .*unexpected end"),
    "twice.csv": (b"text,Text\na,b\n", "two columns called 'text'"),
    "other.csv": (b"body,kind\nhello,text\nbye,text\n", "line 2: .*the fields are 'body', 'kind'"),
    "commas.csv": (b'Title\nen,fr\n"Well, yes",Oui; bien\n', "line 3: .*the fields are 'en', 'fr'"),
    "column.csv": (b'body\n"Well, yes"\n', "line 2: .*the fields are 'body'"),
    "none.csv": (b"prompt,answer\n", "has no rows"),
    "text.parquet": (GOOD, "cannot be read"),
}


@pytest.mark.parametrize("name", BAD)
def test_what_cannot_be_read_is_named(write, name):
    with pytest.raises(UserError, match=f"{name}.*{BAD[name][1]}"):
        contents(write(name, BAD[name][0]))


def test_options_that_cannot_be_met_are_refused(write):
    with pytest.raises(UserError, match="no field 'body'; the fields are 'text'"):
        contents(write("a.jsonl", GOOD), Fields("body"))
    with pytest.raises(UserError, match="excludes"):
        Fields("a", "b")


def test_tokenizers_learn_from_the_text_of_every_kind_of_file(write):
    files = [write("a.txt.gz", gzip.compress(b"plain")), write("b.bin", b"\1\0"), write("c.jsonl", ROWS[:1])]
    assert list(read_texts(files)) == ["plain", "Sodium, in short?\nNA"]
