import pytest

import hotloop
from support import QUICK_RUN, trace

SMALL_GPU_RUN = {"layers": 2, "heads": 2, "width": 128, "context": 128, "batch_tokens": 512, "device": "cuda"}


@pytest.mark.parametrize("where", [{}, pytest.param(SMALL_GPU_RUN, marks=pytest.mark.gpu)], ids=["cpu", "gpu"])
def test_profile_accounts_for_the_whole_step_and_leaves_the_run_as_it_is(where, text_file, tmp_path):
    options = QUICK_RUN | where | {"steps": 2, "optimizer": "muon"}
    plain, profiled = (hotloop.train(text_file, out=tmp_path / str(on), profile=on, **options) for on in (False, True))
    assert trace(plain.out) == trace(profiled.out)
    assert plain.profile is None and profiled.profile in str(profiled)

    _, *parts, total, _ = profiled.profile.splitlines()
    milliseconds = [float(line.split()[-4]) for line in parts]
    assert len(parts) == 10 and min(milliseconds) > 0
    assert sum(milliseconds) == pytest.approx(float(total.split()[-4]), abs=0.06)
