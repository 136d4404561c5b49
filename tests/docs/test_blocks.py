"""Every shell and Python block of the README and the docs is run on the CPU, each in a folder of its own.

One rule scales them down: every model is a toy, and every run is two steps of the default batch in one process.
"""

import re
import shlex
from contextlib import ExitStack
from pathlib import Path

import pytest
import torch

import hotloop
from benchmarks.serving import serving
from hotloop.checkpoint import source
from hotloop.cli import main
from hotloop.training.options import SIZES, Options

ROOT = Path(__file__).parents[2]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
NOT_CODE = ("", "text", "json", "toml")
ADDRESS = "127.0.0.1:8000"
RUNS = ("run", "runs/notes")  # a block that reads one of these, without training it, finds it trained

# Sought in each command of a shell block, and in the whole of a Python block.
SKIPPED = {
    r"^(pip|make|git|cd) ": "installs",
    r"^python -m benchmarks\.": "a benchmark",
    r"^python examples/": "an example, which has its own test",
    r"^(lm_eval|tensorboard|pytest) |--wandb": "needs another program or a service",
    r"(?s)^hotloop tune|^(?!.*is_available).*(cuda|fp8)": "needs a GPU",
}


def blocks():
    for page in ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")):
        text, toml = page.read_text(encoding="utf-8"), ""
        for fence in FENCE.finditer(text):
            language, code = fence.groups()
            toml = code if language == "toml" else toml
            if language not in NOT_CODE:
                line = text.count("\n", 0, fence.start()) + 1
                yield pytest.param(language, code, toml, id=f"{page.name}:{line}")


@pytest.fixture(autouse=True)
def scaled_down(monkeypatch):
    of, short = Options.of.__func__, {"steps": 2, "epochs": None, "batch_tokens": None}
    monkeypatch.setattr(Options, "of", classmethod(lambda cls, keywords: of(cls, keywords | short)))
    for size in SIZES:
        monkeypatch.setitem(SIZES, size, (1, 2, 16, 64))
    monkeypatch.setattr(source, "GPT2_VOCABULARY", 257)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)


def reason_to_skip(code):
    return next((reason for pattern, reason in SKIPPED.items() if re.search(pattern, code)), None)


def commands(code):
    lines = (shlex.split(line, comments=True) for line in code.replace("\\\n", " ").splitlines())
    return [re.sub(r"^(torchrun .*?|python) -m hotloop ", "hotloop ", shlex.join(words)) for words in lines if words]


def run_command(command):
    program, *arguments = shlex.split(command)
    assert program == "hotloop", f"`{command}` is neither run nor in SKIPPED"
    if arguments[0] == "serve":
        with serving(*arguments[1:], "--port", "0") as server:
            assert server.texts() == 0
    else:
        assert main(arguments) == 0, command


def run_python(code):
    with ExitStack() as stack:
        if ADDRESS in code:
            code = code.replace(ADDRESS, f"127.0.0.1:{stack.enter_context(serving('gpt2')).port}")
        exec(code, {"hotloop": hotloop, "torch": torch})


@pytest.mark.parametrize(("language", "code", "toml"), list(blocks()))
def test_block_runs(language, code, toml):
    """`toml` is the page's last block of that kind before this one, and is saved under the name that this one uses."""
    assert language in ("sh", "python")
    parts = commands(code) if language == "sh" else [code]
    if all(map(reason_to_skip, parts)):
        pytest.skip("; ".join(dict.fromkeys(map(reason_to_skip, parts))))
    for name in re.findall(r"(?<![\w/])\w+\.toml", code):
        Path(name).write_text(toml)
    for name in RUNS:
        if re.search(rf"[ \"]{name}[ \"\n]", code) and not re.search(rf"(--out |out=\"){name}\b", code):
            hotloop.train("notes.txt", out=name, tokenizer="bytes")
    for part in parts:
        if not reason_to_skip(part):
            (run_command if language == "sh" else run_python)(part)
