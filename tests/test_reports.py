"""What a run tells of itself: its summary, chart and card, and to a callback, the trackers and a notebook."""

import json
import logging
import math
import shlex
import shutil
import signal
import sys
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock
from xml.etree import ElementTree

import pytest
from huggingface_hub import ModelCard

import hotloop
from hotloop.cli import main
from hotloop.training import folder as run_folder
from hotloop.training.card import Card
from hotloop.training.chart import Chart
from hotloop.training.step import Step
from processes import exit_codes, start_ranks
from support import QUICK_RUN, read_metrics, trace


@pytest.fixture
def train(text_file, out):
    return lambda data=text_file, out=out, **options: hotloop.train(data, out=out, **QUICK_RUN | options)


def at_step_3(metrics):
    return metrics["step"] == 3


def suggestions(run):
    return [shlex.split(line.partition(" hotloop ")[2]) for line in str(run).rpartition("\n\n")[2].splitlines()]


def test_suggested_commands_work_for_each_kind_of_model(train, text_file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("rows.jsonl").write_text(json.dumps({"prompt": "Up?", "completion": "Down."}))
    Path("genes.txt").write_text("GATTACA" * 9)
    base = train("genes.txt", out="-it's $mine", tokenizer="chars", steps=1)
    chat = train("rows.jsonl", out="chat", context=64, steps=1)
    tuned = hotloop.train(text_file, from_="chat", out="tuned", steps=1, device="cpu")
    cases = (base, "GATTACA", []), (tuned, text_file.read_text()[:3], ["--raw"]), (chat, "Who are you?", [])
    for run, start, more in cases:
        generate, serve, extend = suggestions(run)
        assert generate[2].startswith(start) and generate[3:] == more and serve == ["serve", generate[1]]
        assert main([*generate, "--max-tokens", "2", "--device", "cpu"]) == main(extend) == 0
        assert len(read_metrics(run.out)) == 2
        card = (run.out / "README.md").read_text()
        assert ("answers messages" in card) == (run is chat) and ("--raw" in card) == bool(more)


def curves(svg):
    lines = ElementTree.fromstring(svg).iter("{http://www.w3.org/2000/svg}polyline")
    return {x.get("class"): [tuple(map(float, p.split(","))) for p in x.get("points").split()] for x in lines}


def test_chart_is_current_during_a_run_and_whole_after_resuming(train, out, before_step, monkeypatch):
    train(steps=4, val_every=2)
    seen = []
    monkeypatch.setattr(run_folder, "SECONDS_BETWEEN_CHARTS", 0)
    before_step(5, lambda _: seen.extend(curves((out / "loss.svg").read_text())["loss"]))
    train(steps=9, val_every=2)
    drawn = curves((out / "loss.svg").read_text())
    assert len(seen) in (7, 8) and len(drawn["loss"]) == 9 and len(drawn["val_loss"]) == 5
    losses, heights = [line["loss"] for line in read_metrics(out)], [-y for _, y in drawn["loss"]]
    assert sorted(range(9), key=losses.__getitem__) == sorted(range(9), key=heights.__getitem__)


@pytest.mark.parametrize(
    "losses", [[2.0], [0.0] * 3, [math.nan] * 3, [1.0, math.inf, 1e38], [3.0, 5.0] * 20_000], ids=len
)
def test_chart_of_any_run_is_small_and_inside_its_frame(losses):
    chart = Chart()
    for step, loss in enumerate(losses, 1):
        chart.add({"step": step, "loss": loss})
    points = curves(chart.svg()).get("loss", [])
    assert len(chart.svg()) < 15_000 and bool(points) == any(map(math.isfinite, losses))
    assert all(60 <= x <= 720 and 40 <= y <= 360 for x, y in points)
    if len(losses) > 1000:
        assert len(points) > 300 and len({y for _, y in points}) == 1  # each is a mean


def test_card_follows_the_weights_until_it_is_edited(train, out, tmp_path, text_file):
    train(steps=1)
    run, path = train(steps=2), out / "README.md"
    card = ModelCard.load(path)
    assert card.data.pipeline_tag == "text-generation" and card.data.base_model is None
    assert f"step 2, which have the best validation loss, {run.val_loss:.4f}" in card.text
    assert "`text.txt`" in card.text and not any(x.name in card.content for x in (tmp_path, text_file.parent))
    for steps, mine in enumerate([path.read_bytes().replace(b"Limits", b"Notes"), b"caf\xe9", b""], 3):
        path.write_bytes(mine)
        train(steps=steps)
        assert path.read_bytes() == mine


def test_card_names_a_published_base_and_keeps_names_as_text(tmp_path):
    Card("/private/`<b>x\n---\n# y.txt", "someone/1.0", True, {}).write(tmp_path, 1, None)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model == "someone/1.0" and '"role": "user"' in card.text
    assert "on `` `<b>x --- # y.txt ``," in card.text and "private" not in card.text
    Card("a.txt", tmp_path, False, {}).write(tmp_path, 1, None)
    card = ModelCard.load(tmp_path / "README.md")
    assert card.data.base_model is None and f"from `{tmp_path.name}`" in card.text


def test_callback_hears_every_step_and_can_stop_the_run(train, out, tmp_path):
    options, heard = {"steps": 6, "val_every": 2, "dropout": 0.1}, []
    stopped = train(callback=at_step_3, **options)
    assert (stopped.steps, stopped.stopped_by) == (3, "callback")
    assert suggestions(stopped)[-1] == ["train", "--config", f"{out}/train.toml"]
    run = train(callback=lambda metrics: heard.append(metrics) or 1, **options)
    assert heard == read_metrics(out)[3:] and run.stopped_by is None
    assert trace(out) == trace(train(out=tmp_path / "undisturbed", **options).out)


@pytest.mark.parametrize("error", [FileNotFoundError(2, "mine"), SystemExit(3)], ids=repr)
def test_error_in_the_callback_comes_after_a_checkpoint(train, out, error):
    with pytest.raises(type(error)) as raised:
        train(steps=9, callback=MagicMock(side_effect=[None, error]))
    assert raised.value is error
    assert [path.name for path in (out / "checkpoints").iterdir()] == ["step-0000002"]


def test_callback_on_the_first_rank_stops_all(text_file, out):
    options = QUICK_RUN | {"steps": 9, "by_rank": {0: {"callback": at_step_3}}}
    assert exit_codes(start_ranks(2, text_file, out, options)) == [0, 0]
    assert len(read_metrics(out)) == 3


@pytest.mark.gpu
def test_callback_stops_a_gpu_run_one_step_later_and_changes_no_bit(train, out, tmp_path):
    options = {"device": "cuda", "layers": 2, "width": 128, "context": 128, "batch_tokens": 512, "steps": 8}
    heard = []
    assert train(callback=lambda metrics: heard.append(metrics) or at_step_3(metrics), **options).steps == 4
    assert heard == read_metrics(out)
    assert trace(train(**options).out) == trace(train(out=tmp_path / "undisturbed", **options).out)


def test_tensorboard_has_each_step_once_after_some_are_made_again(train, out):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    train(steps=1, val_every=2)
    train(steps=4, val_every=2, save_every=2, tensorboard=True)
    shutil.rmtree(out / "checkpoints" / "step-0000004")
    train(steps=5, val_every=2, tensorboard=True)
    read = events.EventAccumulator(str(out / "tensorboard"))
    read.Reload()
    for name in "loss", "val_loss", "lr":
        expected = [(x["step"], pytest.approx(x[name])) for x in read_metrics(out)[1:] if name in x]
        assert [(event.step, event.value) for event in read.Scalars(name)] == expected


@pytest.fixture
def wandb(monkeypatch):
    module = SimpleNamespace(init=MagicMock(), Error=ConnectionError)
    module.init.return_value.configure_mock(id="abc", step=0)
    for name in "wandb", "wandb.errors":
        monkeypatch.setitem(sys.modules, name, module)
    return module


def test_resumed_run_goes_on_at_wandb(train, out, wandb):
    remote = wandb.init.return_value
    train(steps=2, wandb="mine")
    train(steps=3)
    remote.step = 5  # as after a kill, which leaves W&B ahead of the checkpoint
    train(steps=6, wandb="mine")
    starts = [[call.kwargs[key] for key in ("project", "id", "resume")] for call in wandb.init.call_args_list]
    assert starts == [["mine", None, None], ["mine", "abc", "allow"]]
    sent = [{"step": call.kwargs["step"]} | call.args[0] for call in remote.log.call_args_list]
    assert sent == [line for line in read_metrics(out) if line["step"] not in (3, 4)]
    assert [call.kwargs for call in remote.finish.call_args_list] == [{"exit_code": 0}] * 2


def test_what_cannot_report_is_refused_before_training(train, out, wandb, monkeypatch):
    wandb.init.side_effect = wandb.Error("No API key.")
    with pytest.raises(hotloop.UserError, match=r"No API key\.\nRun `wandb login`"):
        train(wandb="mine")
    for name, value, module in ("wandb", "mine", "wandb.errors"), ("tensorboard", True, "torch.utils.tensorboard"):
        monkeypatch.setitem(sys.modules, module, None)
        with pytest.raises(hotloop.UserError, match=f"pip install {name}"):
            train("not even looked for", **{name: value})
    with pytest.raises(hotloop.UserError, match="callback must be a function"):
        train(callback=[print])
    assert not out.exists()


@pytest.mark.parametrize("notebook", [False, True])
def test_only_a_notebook_gets_notes_and_a_bar_unasked(train, notebook, monkeypatch, capsys):
    log = logging.getLogger("hotloop")
    monkeypatch.setattr(log, "propagate", False)  # to pytest's handlers
    monkeypatch.setattr(log, "handlers", [])
    if notebook:
        monkeypatch.setitem(sys.modules, "ipykernel", SimpleNamespace())
    for steps in 1, 2:
        train(steps=steps)
        shown = capsys.readouterr().err
        assert shown.count("Model: ") == ("%|" in shown) == ("\r" in shown) == notebook
    assert (log.level, log.handlers) == (logging.NOTSET, [])


def test_traceback_of_an_interrupt_does_not_hold_the_model(train, before_step):
    before_step(2, lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt) as raised:
        train(steps=9)
    assert not [x for frame, _ in traceback.walk_tb(raised.tb) for x in frame.f_locals.values() if isinstance(x, Step)]


def test_run_in_another_thread(train):
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(train, steps=9, callback=at_step_3).result().steps == 3
