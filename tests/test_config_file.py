"""`--config`, and the one that each run saves."""

import shutil
import tomllib
from pathlib import Path

import pytest

import hotloop
from hotloop.cli import main
from hotloop.training.config_file import config_text, with_config
from hotloop.training.options import Options
from support import QUICK_RUN, read_metrics, trace


@pytest.fixture(autouse=True)
def project(tmp_path, text_file, monkeypatch):
    """The working directory, whose name a glob would misread."""
    folder = tmp_path / "my [own] project"
    folder.mkdir()
    shutil.copy(text_file, folder / "text.txt")
    monkeypatch.chdir(folder)
    return folder


def test_flags_override_the_file_whose_paths_are_its_own(project, monkeypatch):
    lines = ['data = "*.txt"', 'out = "run"', "epochs = 9", "seed = 1", "warmup-steps = 2", "bias = false"]
    Path("my.toml").write_text("\n".join([*lines, *(f"{name} = {value!r}" for name, value in QUICK_RUN.items())]))
    same = hotloop.train("text.txt", out=project / "same", **QUICK_RUN, steps=3, seed=2, warmup_steps=2, bias=False)
    monkeypatch.chdir(project.parent)
    assert main(["train", "--config", f"{project.name}/my.toml", "--steps", "3", "--seed", "2"]) == 0
    assert trace(project / "run") == trace(same.out)


def test_saved_file_resumes_and_repeats_the_run_from_anywhere(project, tmp_path, monkeypatch):
    hotloop.train("text.txt", out="base", **QUICK_RUN, steps=1)
    Path("held.md").write_text("Something else. " * 9)
    options = {"from_": Path("base"), "val": "held.md", "add_token": '<"\\\x7f😀>', "lr": 1e-5, "device": "cpu"}
    hotloop.train("t*.txt", out="run", steps=4, callback=lambda line: line["step"] == 2, **options)
    Path("run").rename(tmp_path / "moved")
    monkeypatch.chdir(tmp_path)
    assert main(["train", "--config", "moved/train.toml"]) == 0
    again = hotloop.train(config="moved/train.toml", out="again")
    assert again.steps == 4 and trace(Path("moved")) == trace(again.out)
    assert hotloop.train(config="moved/train.toml", steps=5).steps == 5
    assert tomllib.loads(Path("moved/train.toml").read_text())["steps"] == 5


def test_paths_that_can_be_read_only_once_are_saved(project):
    hotloop.train(Path().glob("*.txt"), val=Path().glob("*.txt"), out="run", **QUICK_RUN, steps=1)
    saved = tomllib.loads(Path("run/train.toml").read_text())
    assert saved["data"] == saved["val"] == [str(project / "text.txt")]


@pytest.mark.parametrize("given", [{"data": [{"text": "a"}]}, {"data": "text.txt", "val": 0.1}], ids=str)
def test_data_that_is_no_path_is_refused(given):
    with pytest.raises(hotloop.UserError, match="must be a path or a list of paths"):
        hotloop.train(out="run", **QUICK_RUN | given)


@pytest.mark.parametrize("rest", [[], ["--out", "run"]], ids=len)
def test_file_of_options_is_not_taken_for_data(rest, project, capsys):
    (project / "books.toml").write_text('data = "text.txt"\n' * 99)
    assert main(["train", "books.toml", *rest]) == 2
    assert "Give it with --config" in capsys.readouterr().err
    assert not (project / "run").exists()


def test_names_are_not_taken_for_paths(project):
    for name in "bytes", "bpe:300", "gpt2":
        Path(name).mkdir()
        saved = tomllib.loads(config_text("text.txt", Options(tokenizer=name, from_="someone/model", val="none")))
        expected = {"tokenizer": name, "from": "someone/model", "val": "none"}
        assert saved == {"out": ".", "data": [str(project / "text.txt")], **expected}


def test_choices_are_read_in_any_case_as_flags_are():
    Path("my.toml").write_text('size = "124M"\noptimizer = "AdamW"')
    assert Options.of(with_config("my.toml", {})) == Options(size="124m", optimizer="adamw")


def test_keyword_of_none_gives_the_choice_back():
    Path("my.toml").write_text("lr = 0.1\nseed = 3")
    assert with_config("my.toml", {"lr": None}) == {"lr": None, "seed": 3}


def test_folder_from_before_these_files_resumes_and_gains_them():
    run = hotloop.train("text.txt", out="run", **QUICK_RUN, steps=2)
    new = [run.out / name for name in ("train.toml", "loss.svg", "README.md")]
    for path in new:
        path.unlink()
    record = run.out / "hotloop.json"
    record.write_text(record.read_text().replace('"wandb_id"', '"other"'))
    assert "--config" not in str(hotloop.train("text.txt", out="run", **QUICK_RUN, steps=2))
    hotloop.train("text.txt", out="run", **QUICK_RUN, steps=3)
    assert len(read_metrics(run.out)) == 3 and all(path.exists() for path in new)


MISTAKES = {
    "steps = ": "my.toml is not valid TOML: Invalid value",
    "step = 3": "In my.toml: There is no option 'step'. Did you mean 'steps'?",
    'steps = "3"': "In my.toml: --steps must be a whole number",
    "data = 3": "data must be a text in quotes or a list of them, not 3",
    'val = ["a", 3]': "val must be a text",
    'from = ["a"]': "from must be a text in quotes, not",
    "[model]\nlayers = 3": "[model] is a table",
    'data = "text.txt"': "Give --out",
    'data = "lost.txt"\nout = "run"': "No file matches",
    None: "Cannot read my.toml",
}


@pytest.mark.parametrize("text", MISTAKES)
def test_mistake_gets_one_line(text, capsys):
    if text:
        Path("my.toml").write_text(text)
    assert main(["train", "--config", "my.toml", "--device", "cpu"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert MISTAKES[text] in message
