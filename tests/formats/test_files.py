import errno
import gzip
import io
import os
import resource
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import nnet
from nnet.errors import FormatError
from nnet.formats.io.files import (
    check_writable,
    open_input,
    open_output,
    read_matrix,
    read_object,
    read_text,
    read_vector,
    write_object,
)

ROOT = Path(__file__).parents[2]


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("old").write_bytes(b"old")


def write(name, data=b"new"):
    with open_output(name) as file:
        file.write(data)


def write_in_child(name, body, **options):
    code = f"import os\nfrom nnet.formats.io.files import open_output\nwith open_output({name!r}) as f: {body}"
    return subprocess.run([sys.executable, "-c", code], env=os.environ | {"PYTHONPATH": str(ROOT)}, **options)


def test_output_keeps_links_and_mode_and_may_be_the_input():
    os.chmod("old", 0o640)
    os.symlink("old", "link")
    with open_input("link") as source, open_output("link") as file:
        file.write(source.read() + b"er")
        file.flush()
        assert read_text("old") == "old"
    assert (read_text("old"), os.stat("old").st_mode & 0o777, os.path.islink("link")) == ("older", 0o640, True)


def test_an_interrupted_write_leaves_no_trace():
    with pytest.raises(KeyboardInterrupt), open_output("old") as file:
        file.write(b"new")
        raise KeyboardInterrupt
    assert (os.listdir(), read_text("old")) == (["old"], "old")


def test_the_old_file_survives_a_kill_and_a_size_limit():
    def limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))

    full = write_in_child("old", "f.write(bytes(1000))", preexec_fn=limit, capture_output=True)
    assert b"old: cannot write: File too large" in full.stderr and os.listdir() == ["old"]
    killed = write_in_child("old", "f.write(b'new'); f.flush(); os.kill(os.getpid(), 9)")
    assert killed.returncode == -signal.SIGKILL
    assert read_text("old") == "old"


@pytest.mark.parametrize("name", ["-", "/dev/stdout"])
def test_standard_output_is_never_replaced(name):
    with open("old", "ab") as log:
        write_in_child(name, "f.write(b'new')", stdout=log, check=True)
    assert read_text("old") == "oldnew"


def test_a_fifo_is_written_directly():
    os.mkfifo("fifo")
    with open(os.open("fifo", os.O_RDONLY | os.O_NONBLOCK), "rb") as end:
        write("fifo")
        assert end.read() == b"new"


def test_commands_offsets_and_paths():
    write("| tr a-z A-Z > 'a b'", b"key [ 1 2 ]")
    assert read_text("cat 'a b' |") == "KEY [ 1 2 ]"
    assert read_text("yes | head -n 1 |") == "y\n"
    assert read_vector("a b:4").tolist() == [1, 2]
    write(Path("| x |"))
    assert read_text(Path("| x |")) == "new"


@pytest.mark.parametrize(
    ("action", "name", "message"),
    [
        (read_matrix, "absent", "absent: cannot read: No such file"),
        (read_matrix, ".", "Is a directory"),
        (read_matrix, "old:3", "past the end"),
        (read_matrix, "ark:old", "not a table specifier"),
        (read_matrix, "exit 3 |", "failed with exit status 3"),
        (read_matrix, "echo [ 1 ]; exit 3 |", "failed with exit status 3"),
        (read_matrix, "gzip < old |", "this is a gzip file.*, not a matrix"),
        (read_text, "false | cat |", "failed with exit status 1"),
        (read_text, "/dev/zero", "binary data"),
        (read_text, "a\0b", "not a file name"),
        (write, "| cat > /dev/null; exit 4", "failed with exit status 4"),
        (lambda name: write(name, bytes(1 << 20)), "| exit 4", "failed with exit status 4"),
        (write, "cat |", r"given as '\| command'"),
        (write, "absent/file", "cannot write: No such file"),
        (check_writable, "absent/file", "cannot write: No such file"),
        (check_writable, ".", "Is a directory"),
    ],
)
def test_failures(action, name, message):
    with pytest.raises(FormatError, match=message):
        action(name)


def test_a_failed_sync_part_way_through_a_long_file_keeps_the_old_one(monkeypatch):
    """Linux reports a failed write to one fsync only, so the last one would succeed."""
    failures = [OSError(errno.EIO, os.strerror(errno.EIO))]

    def fsync(descriptor):
        if failures:
            raise failures.pop()

    monkeypatch.setattr(os, "fsync", fsync)
    Path("long").write_bytes(b"before")
    files = set(os.listdir())
    with pytest.raises(FormatError, match="long: cannot write: Input/output error"):
        write("long", bytes(1 << 25))
    assert Path("long").read_bytes() == b"before"
    assert set(os.listdir()) == files


@pytest.mark.parametrize("binary", [True, False])
@pytest.mark.parametrize(
    "opener",
    [
        io.BytesIO,
        tempfile.TemporaryFile,
        tempfile.NamedTemporaryFile,
        tempfile.SpooledTemporaryFile,
        lambda: tempfile.TemporaryFile(buffering=0),  # noqa: SIM115
    ],
)
def test_file_objects_are_used_from_where_they_stand_and_left_open(opener, binary):
    with opener() as file:
        file.write(b"before")
        for number in 1, 2:
            with write_object(file, binary) as writer:
                writer.token("<Number>")
                writer.write_int(number)
        file.seek(len(b"before"))
        for number in 1, 2:
            with read_object(file) as reader:
                reader.expect("<Number>")
                assert reader.read_int() == number
        assert file.read() == b""


def test_a_model_passes_through_a_compressed_file_object(tmp_path):
    network = nnet.Network.from_config("input name=input dim=3\noutput-layer name=output dim=2 param-stddev=1")
    with gzip.open(tmp_path / "model.gz", "wb") as file:
        network.write(file)
    with gzip.open(tmp_path / "model.gz") as file:
        assert nnet.read(file).compute([[1, 2, 3]]).tolist() == network.compute([[1, 2, 3]]).tolist()


def test_unusable_file_objects_are_refused(tmp_path):
    (tmp_path / "a").write_text("[ 1 ]")
    with open(tmp_path / "a") as file, pytest.raises(FormatError, match="a: the file is open as text"):
        read_matrix(file)
    with (
        open(tmp_path / "a", "rb") as file,
        pytest.raises(FormatError, match="a: cannot write"),
        write_object(file, True),
    ):
        pass
    with pytest.raises(FormatError, match="a: the file is closed"):
        read_matrix(file)
    with pytest.raises(FormatError, match="a file name or a binary file object, not bytes"):
        read_matrix(b"[ 1 ]")
