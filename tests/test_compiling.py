import os
from functools import partial

import pytest

from hotloop.runtime.compiling import fill_cache

pytestmark = pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")


def test_every_job_runs_once_in_another_process(tmp_path):
    def job(index):
        (tmp_path / f"{index} {os.getpid()}").touch(exist_ok=False)

    fill_cache([partial(job, index) for index in range(40)])
    indices, processes = zip(*(map(int, path.name.split()) for path in tmp_path.iterdir()), strict=True)
    assert sorted(indices) == list(range(40))
    assert os.getpid() not in processes


def test_failing_jobs_leave_no_process_behind(tmp_path):
    def job():
        (tmp_path / str(os.getpid())).touch()
        raise RuntimeError

    fill_cache([job] * 40)
    processes = [int(path.name) for path in tmp_path.iterdir()]
    assert processes
    for process in processes:
        with pytest.raises(ProcessLookupError):
            os.kill(process, 0)
