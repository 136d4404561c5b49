import re
import runpy
import sys
from pathlib import Path

import pytest


def test_three_changed_lines_train_the_same_model(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["speed_up.py", "--layers=1", "--length=16", "--vocabulary=300", "--steps=2"])
    runpy.run_path(str(Path(__file__).parents[2] / "examples" / "speed_up.py"))
    plain, fast = map(float, re.findall(r"loss (\S+),", capsys.readouterr().out))
    assert fast == pytest.approx(plain, rel=0.01)
    assert fast < 5  # chance is 5.7
