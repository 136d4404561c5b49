"""`hotloop generate` and `hotloop eval`, as a user meets them."""

import io
import json
from pathlib import Path

import pytest

import hotloop
from hotloop.cli import main
from support import as_flags

SAMPLED = {"max_tokens": 10, "temperature": 1.2, "top_k": 100, "top_p": 0.95, "seed": 4}
PROMPTS = ["first, and slow to end", "x" * 47, "café"]  # the second fills the context, and so ends first


@pytest.fixture(autouse=True)
def workplace(tmp_path, folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("model").symlink_to(folder)
    Path("text.txt").write_text("Some words to score. " * 5)
    Path("rows.jsonl").write_text('{"text": "a b", "ctx": "a", "endings": ["b", "c"], "label": 1}\n')
    Path("empty.txt").touch()
    Path("one.txt").write_text("x")
    Path("latin.txt").write_bytes(b"caf\xe9")


@pytest.fixture
def run(capsys, monkeypatch):
    """The status, standard output and standard error."""

    def command(name, *words, stdin=b""):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(stdin)))
        return main([name, "--device", "cpu", *words]), *capsys.readouterr()

    return command


def test_json_has_a_line_a_prompt_in_order(run, model):
    status, result, notes = run("generate", "model", *PROMPTS, "--json", *as_flags(SAMPLED))
    assert status == 0 and "context was full before --max-tokens, in 1 of 3" in notes
    assert list(map(json.loads, result.splitlines())) == [
        {"prompt": prompt, "text": whole.text, "tokens": whole.tokens, "finish_reason": whole.finish_reason}
        for prompt, whole in zip(PROMPTS, model.complete(PROMPTS, **SAMPLED), strict=True)
    ]


def test_plain_output_is_each_prompt_with_its_continuation(run, model):
    _, result, _ = run("generate", "model", *PROMPTS, *as_flags(SAMPLED), "--slots", "2")
    assert result == "\n".join(f"{a}{b}\n" for a, b in zip(PROMPTS, model.generate(PROMPTS, **SAMPLED), strict=True))


def test_stop_may_be_given_again(run, model):
    text = model.generate("a", **SAMPLED)
    stop = next(filter(str.isalnum, text))
    _, result, _ = run("generate", "model", "a", "--json", *as_flags(SAMPLED), "--stop", stop, "--stop", "never")
    assert json.loads(result)["text"] == text.partition(stop)[0] and json.loads(result)["finish_reason"] == "stop"


LINES = ["one", " twö\x0c "]


@pytest.mark.parametrize(
    ("words", "prompts"),
    [
        (["--json"], LINES),
        (["-", "--json"], LINES),
        (["--json", "-"], LINES),
        (["--json", "--file", "-"], LINES),
        (["zero", "--json", "--file", "prompts.txt"], ["zero", *LINES]),
        (["-", "--json", "--file", "one.txt"], [*LINES, "x"]),
        (["a", "--json", "b", ""], ["a", "b", ""]),
        (["--json", "- an item", "-5"], ["- an item", "-5"]),
        (["--json", "--", "--word"], ["--word"]),
    ],
    ids=ascii,
)
def test_prompts_come_from_arguments_a_file_or_standard_input(run, words, prompts):
    saved = "\ufeffone\r\n\r\n twö\x0c ".encode()
    Path("prompts.txt").write_bytes(saved)
    status, result, notes = run("generate", "--max-tokens", "1", "model", *words, stdin=saved)
    assert (status, notes) == (0, "")
    assert [json.loads(line)["prompt"] for line in result.splitlines()] == prompts


def test_terminal_without_a_character_gets_an_escape(run, monkeypatch):
    monkeypatch.setattr("sys.stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert run("generate", "model", "café", "--max-tokens", "0")[0] == 0
    assert terminal.buffer.getvalue() == b"caf\\xe9\n"


@pytest.mark.parametrize(
    ("file", "options"),
    [
        ("text.txt", {"context": 16, "stride": 8, "limit": 3}),
        ("rows.jsonl", {"task": "lambada"}),
        ("rows.jsonl", {"task": "hellaswag"}),
    ],
    ids=str,
)
def test_eval_prints_the_figures_and_the_protocol(run, model, file, options):
    figures = model.evaluate(file, **options)
    assert run("eval", "model", file, "--json", *as_flags(options)) == (0, json.dumps(figures) + "\n", "")
    _, result, _ = run("eval", "model", file, *as_flags(options))
    for line, (name, value) in zip(result.splitlines(), figures.items(), strict=True):
        assert line.startswith(name.replace("_", " "))
        assert line.endswith(f"{value:,.4f}" if isinstance(value, float) else str(value))


def test_options_of_loading_reach_the_model(run):
    figures = hotloop.load("model", device="cpu", weight_bits=8).evaluate("text.txt")
    assert json.loads(run("eval", "model", "text.txt", "--json", "--weight-bits", "8")[1]) == figures


MISTAKES = {
    "generate": "required: MODEL",
    "generate model": "There is no prompt",
    "generate ./absent a": "is not a model",
    "generate . a": "has no config.json",
    "generate model --file absent.txt": "Cannot read absent.txt",
    "generate model --file empty.txt": "There is no prompt",
    "generate model --file latin.txt": "line 1: this is not UTF-8",
    "generate model a " + "b" * 49: "Prompt 2",
    "generate model a --temperature -1": "--temperature must be at least 0",
    "generate model a --max-tokens many": "--max-tokens",
    "generate model a --temp 1": "--temp. See `hotloop generate --help`",
    "generate model a --weight-bits 4": "--weight-bits must be one of 8",
    "generate model a --precision fp8": "for training only",
    "generate model a --slots 0": "--slots must be at least 1",
    "generate model a --tokenizer absent.json": "no tokenizer.json",
    "eval model": "required: DATA",
    "eval model absent.txt": "No file matches",
    "eval model one.txt": "at least 2 tokens",
    "eval model rows.jsonl --text-field q": "no field 'q'",
    "eval model text.txt --task lambada": "line 1: this is not a JSON object",
    "eval model empty.txt --task hellaswag": "is empty",
    "eval model text.txt --task mmlu": "hellaswag",
    "eval model text.txt --context 49": "more than the model's 48",
    "eval model text.txt --stride 49": "would skip tokens",
    "eval model text.txt --limit 0": "--limit must be at least 1",
    "eval model rows.jsonl --task lambada --stride 2": "no effect",
}


@pytest.mark.parametrize("mistake", MISTAKES)
def test_mistake_gets_status_2_and_a_short_message(run, mistake):
    status, result, message = run(*mistake.split())
    assert (status, result) == (2, "")
    assert message.startswith("hotloop: ") and len(message.splitlines()) <= 2
    assert MISTAKES[mistake] in message


def test_standard_input_must_be_utf_8(run):
    status, _, message = run("generate", "model", stdin=b"caf\xe9")
    assert status == 2 and "not UTF-8" in message
