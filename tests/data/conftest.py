import json

import pytest


@pytest.fixture
def write(tmp_path):
    """Bytes as they are, and a list as JSON Lines."""

    def write(name, contents):
        if isinstance(contents, list):
            contents = "".join(json.dumps(row) + "\n" for row in contents).encode()
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(contents)
        return tmp_path / name

    return write
