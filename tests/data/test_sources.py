import os
from pathlib import Path

import pytest

from hotloop.data.reading import read_blocks
from hotloop.data.sources import find_files
from hotloop.errors import UserError


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, contents=b"text"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(contents)
    return path


def test_order_follows_the_patterns_then_the_names_and_no_file_comes_twice(tmp_path):
    for name in ["d/z.txt", "d/sub/b.md", "d/a.txt", "d/.hidden", "d/.git/config", "last.txt"]:
        write(name)
    found = find_files(["last.txt", "d", "d/**/*.txt", tmp_path / "d/a.txt"])
    assert found == [Path(name) for name in ["last.txt", "d/a.txt", "d/sub/b.md", "d/z.txt"]]


def test_an_existing_name_is_not_a_glob():
    write("notes d.txt")
    path = write("notes [draft].txt")
    assert find_files([str(path)]) == [path]


def test_linked_folders_are_followed_and_loops_end(tmp_path):
    write("d/a.txt")
    write("elsewhere/b.txt")
    Path("d/link").symlink_to(tmp_path / "elsewhere")
    Path("d/loop").symlink_to(tmp_path / "d")
    assert find_files(["d"]) == [Path("d/a.txt"), Path("d/link/b.txt")]


@pytest.mark.parametrize("pattern", ["d", "d/*", "d/**"])
def test_strays_in_a_folder_are_skipped_aloud(pattern, caplog):
    good = write("d/a.txt")
    write("d/empty.txt", b"")
    write("d/photo.png", b"\x89PNG\0\0")
    os.mkfifo("d/pipe")
    assert find_files([pattern]) == [good]
    for note in ["Skipped 3 ", "empty.txt (empty)", "photo.png (binary", "pipe (not a regular file)"]:
        assert note in caplog.text


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("a.txt", b"", "empty"),
        ("a.txt", b"\xef\xbb\xbf", "empty"),
        ("a.bin", b"", "empty"),
        ("a.txt", b"a\0b", "binary"),
    ],
)
def test_a_named_file_or_a_whole_folder_without_data_is_refused(name, contents, cause):
    path = write(f"d/{name}", contents)
    with pytest.raises(UserError, match=f"{name} is {cause}"):
        find_files([path])
    with pytest.raises(UserError, match="holds no data"):
        find_files(["d"])


@pytest.mark.parametrize(
    ("name", "contents", "cause"),
    [
        ("b.txt", "one\ncafé".encode("latin-1"), "line 2.*UTF-8"),
        ("b.txt", "text".encode("utf-16"), "UTF-16"),
        ("b.XLSX", b"PK", "Save it as CSV"),
        ("b.txt.xz", b"\xfd7z", "Unpack"),
        ("b.bin.gz", b"\x1f\x8b\0", "in place"),
        ("b.txt.gz", b"\x1f\x8b\0", "cannot be unpacked"),
        ("b.txt.zst", b"plain text", "cannot be unpacked"),
        ("b.pkl", b"\x80\0", "pickles"),
    ],
)
def test_data_in_another_form_is_refused_even_in_a_folder(name, contents, cause):
    write("d/a.txt")
    write(f"d/{name}", contents)
    with pytest.raises(UserError, match=f"{name}.*{cause}"):
        find_files(["d"])


@pytest.mark.parametrize("patterns", [[], [""], ["missing.txt"], ["*.md"]])
def test_nothing_found_is_refused(patterns):
    write("a.txt")
    with pytest.raises(UserError, match=r"No data|No file matches"):
        find_files(patterns)


def test_a_file_that_cannot_be_opened_is_named():
    with pytest.raises(UserError, match=r"Cannot read gone\.txt"):
        next(read_blocks(Path("gone.txt")))


def test_byte_order_mark_and_crlf_give_the_clean_text():
    text = "naïve line\n" * 20_000
    assert "".join(read_blocks(write("a.txt", text.replace("\n", "\r\n").encode("utf-8-sig")))) == text


def test_a_bad_byte_far_into_a_file_is_reported_with_its_line():
    with pytest.raises(UserError, match="line 50001"):
        list(read_blocks(write("a.txt", b"line\n" * 50_000 + b"\xff")))


@pytest.mark.parametrize("pattern", [".", "*", "**/*.md"])
def test_run_that_is_saved_among_the_data_is_not_data(pattern):
    for name in ["a.md", "runs/x/hotloop.json", "runs/x/README.md", "runs/x/checkpoints/step-1/state.json"]:
        write(name)
    assert find_files([pattern]) == [Path("a.md")]
    assert find_files(["runs/x/*.md"]) == [Path("runs/x/README.md")]
    with pytest.raises(UserError, match="runs/x holds no data"):
        find_files(["runs/x"])
