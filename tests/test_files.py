"""Replacing a file without leaving half of one."""

import pytest

from hotloop.files import replacing, write_text


def test_interrupted_replacement_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "weights"
    write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as aside:
        aside.write_text("half of the n")
        raise KeyboardInterrupt
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"weights": "old"}
