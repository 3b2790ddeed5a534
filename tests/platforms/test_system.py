"""Names, pipes, streams and files, as every system must have them. `.ci/platforms` runs these on Windows too."""

import io
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st

import nnet
from nnet import system
from nnet.devices.resources.cache import CodeCache
from nnet.errors import FormatError
from nnet.formats.io.files import open_input, open_output, read_matrix, split_offset, write_object
from nnet.formats.io.source import ByteSource
from nnet.formats.tables.specifiers import parse_rspecifier, parse_wspecifier
from nnet.speech.audio.reading import Recording, read_audio

AWKWARD = b"\r\n\n\x1a\0\xff"  # what a stream in text mode would change, or stop at
AWKWARD_MATRIX = np.frombuffer(b"\r\n\n\x3f\x1a\x1a\n\x3f", np.float32).reshape(1, 2)
NETWORK = "input-node name=input dim=2\noutput-node name=output input=input"


def python(code):
    """A command line that both bash and cmd.exe read alike."""
    return f'"{sys.executable}" -c "import sys; {code}"'


def printing(name):
    return python(f"sys.stdout.buffer.write(open('{name}', 'rb').read())")


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@given(st.sampled_from(["C:\\", "c:/", "D:", "\\\\server\\share\\", "\\\\?\\C:\\"]), st.integers(1, 10**12))
def test_a_drive_letter_is_not_an_offset(drive, offset):
    name = drive + "17\\feats.ark"
    assert split_offset(name) == (name, 0)
    assert split_offset(f"{name}:{offset}") == (name, offset)
    assert parse_rspecifier(f"ark,s:{name}").archive == name
    assert parse_wspecifier(f"ark,scp:{name},{name}.scp")[:2] == (name, f"{name}.scp")


def test_a_script_points_into_an_archive_on_a_drive(tmp_path):
    """On Linux, the drive and the backslashes are just part of the name."""
    name = str(tmp_path / "my f\u00e9ats \uc548.ark") if system.WINDOWS else "C:\\data\\my f\u00e9ats \uc548.ark"
    with nnet.TableWriter(f"ark,scp:{name},feats.scp") as writer:
        writer.write("a", AWKWARD_MATRIX)
        writer.write("b", 2 * AWKWARD_MATRIX)
    assert Path("feats.scp").read_bytes() == f"a {name}:2\nb {name}:27\n".encode()
    np.testing.assert_array_equal(dict(nnet.read_table("scp:feats.scp"))["b"], 2 * AWKWARD_MATRIX)
    np.testing.assert_array_equal(read_matrix(f"{name}:2"), AWKWARD_MATRIX)


def test_standard_streams_stay_binary(program):
    nnet.Network.from_config(NETWORK).write("identity.raw")
    with nnet.TableWriter("ark:feats.ark") as writer:
        writer.write("a", AWKWARD_MATRIX)
    archive = Path("feats.ark").read_bytes()
    assert program("nnet-compute", "identity.raw", "ark:-", "ark:-", input=archive).stdout == archive


def test_redirected_text_is_utf8_with_plain_line_ends(program):
    nnet.Network.from_config(NETWORK).write("identity.raw")
    printed = program("nnet-info", "identity.raw").stdout
    assert b"\n" in printed and b"\r" not in printed
    log = program("nnet-info", "\uc548.raw", check=False).stderr
    assert "\uc548.raw".encode() in log and log.count(b"\n") == 1 and b"\r" not in log


def test_commands_carry_any_bytes():
    with open_output("| " + python("open('copy', 'wb').write(sys.stdin.buffer.read())")) as pipe:
        pipe.write(AWKWARD)
    with open_input(printing("copy") + " |") as pipe:
        assert not system.can_seek(pipe)
        assert pipe.read() == AWKWARD


def test_an_object_is_read_from_a_pipe_that_holds_more():
    with write_object("two", binary=True) as writer:
        writer.write_matrix(AWKWARD_MATRIX)
        writer.write_matrix(AWKWARD_MATRIX)
    np.testing.assert_array_equal(read_matrix(printing("two") + " |"), AWKWARD_MATRIX)


def test_a_command_that_fails_is_named():
    with pytest.raises(FormatError, match="exit status 3"):
        read_matrix(python("sys.exit(3)") + " |")
    with pytest.raises(FormatError, match="exit status 3"), open_output("| " + python("sys.exit(3)")) as pipe:
        pipe.write(bytes(1 << 22))


def test_a_command_runs_in_another_folder(tmp_path):
    folder = tmp_path / "it's a & b"
    folder.mkdir()
    (folder / "data").write_bytes(AWKWARD)
    with open_input(system.command_in_folder(printing("data"), str(folder)) + " |") as pipe:
        assert pipe.read() == AWKWARD


def test_audio_comes_from_a_command():
    samples = np.arange(-500, 500, dtype=np.int16)
    soundfile.write("\uc548.flac", samples, 8000)
    np.testing.assert_array_equal(read_audio("\uc548.flac").samples, samples)
    os.rename("\uc548.flac", "sound")
    np.testing.assert_array_equal(Recording("a", printing("sound") + " |").read().samples, samples)


def test_the_null_device_takes_output():
    with open_output(os.devnull) as file:
        file.write(AWKWARD)
    assert os.listdir() == []


def test_a_model_is_edited_in_place_but_no_other_input_is_written_over(cli):
    nnet.Network.from_config(NETWORK).write("model.raw")
    cli("copy", "--binary=false", "model.raw", "model.raw")
    assert Path("model.raw").read_bytes().startswith(b"<Nnet3>")
    with nnet.TableWriter("ark:feats.ark") as writer:
        writer.write("a", AWKWARD_MATRIX)
    refusal = cli("compute", "--acoustic-scale=2", "model.raw", "ark:feats.ark", "ark:feats.ark", status=1).err
    assert "this output is also an input" in refusal
    np.testing.assert_array_equal(dict(nnet.read_table("ark:feats.ark"))["a"], AWKWARD_MATRIX)


def test_a_file_is_replaced_while_a_large_array_from_it_lives():
    Path("graph").write_bytes(b"\1" * (1 << 21))
    with open("graph", "rb") as file:
        array = ByteSource(file, "graph", binary=True).mapped(np.uint8, 1 << 21, "a graph")
    with open_output("graph") as file:
        file.write(b"new")
    assert Path("graph").read_bytes() == b"new" and array.all()


@pytest.mark.parametrize(("refusals", "want"), [(2, b"new"), (100, b"old")])
def test_windows_waits_a_little_for_a_file_that_is_open(refusals, want, monkeypatch):
    answers, replace = [PermissionError(13, "Access is denied")] * refusals, os.replace

    def reluctant_replace(source, target):
        if answers:
            raise answers.pop()
        replace(source, target)

    monkeypatch.setattr(system, "WINDOWS", True)
    monkeypatch.setattr(system.time, "sleep", lambda seconds: None)
    monkeypatch.setattr(os, "replace", reluctant_replace)
    Path("model").write_bytes(b"old")
    try:
        with open_output("model") as file:
            file.write(b"new")
    except FormatError as error:
        assert want == b"old" and str(error).startswith("model: cannot write: ") and "open" in str(error)
    assert os.listdir() == ["model"] and Path("model").read_bytes() == want


def test_windows_text_streams_become_plain(monkeypatch):
    monkeypatch.setattr(system, "WINDOWS", True)
    monkeypatch.delenv("PYTHONIOENCODING", raising=False)
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", "backslashreplace", newline="\r\n")
    system.use_plain_text(stream)
    print("\uc548\udcff", file=stream, flush=True)
    assert stream.buffer.getvalue() == "\uc548\\udcff\n".encode()


def test_the_cache_keeps_any_bytes(monkeypatch):
    monkeypatch.setenv("NNET_CACHE_DIR", "cache")
    CodeCache().put("key", b"old")
    CodeCache().put("key", AWKWARD)
    assert CodeCache().get("key") == AWKWARD
