import io
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays

from nnet.errors import ConfigError, FormatError
from nnet.formats.io.kinds import describe
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.text.config import ConfigLine, parse_config, read_config, to_ints
from nnet.formats.transitions import TransitionModel
from nnet.scalars import to_bool, to_float, to_int

DATA = Path(__file__).parents[1] / "data" / "formats"
INTS = st.integers(-(2**31), 2**31 - 1)


class Trickle(io.RawIOBase):
    """A pipe that gives a few bytes at a time."""

    def __init__(self, data):
        self.data = io.BytesIO(data)

    def readable(self):
        return True

    def read1(self, size):
        return self.data.read(3)

    def readinto(self, buffer):
        return self.data.readinto(buffer[:3])


@given(
    st.booleans(),
    st.sampled_from([io.BytesIO, Trickle]),
    st.lists(st.tuples(INTS, INTS), max_size=4),
    arrays(st.sampled_from(["f4", "f8"]), array_shapes(min_dims=2, max_dims=2), elements=st.floats(width=32)),
)
def test_everything_written_is_read_back(binary, source, pairs, matrix):
    file, ints = io.BytesIO(), [first for first, _ in pairs]
    writer = Writer.open(file, binary)
    writer.token("<Größe>")
    writer.write_bool(True)
    writer.write_int(32)  # in binary, its first byte is a space
    writer.write_float(0.25)
    writer.write_double(-1e100)
    writer.write_ints(ints)
    writer.write_int_pairs(pairs)
    writer.write_vector(matrix[:, 0])
    writer.write_matrix(matrix.T)
    writer.write_matrix(np.zeros((0, 3)))
    writer.write_vector([])

    reader = Reader.open(source(file.getvalue()), "x")
    assert not reader.accept("<Grö") and reader.accept("<Größe>")
    assert reader.read_bool() is True and not reader.accept("<Absent>")
    assert (reader.read_int(), reader.read_float(), reader.read_float()) == (32, 0.25, -1e100)
    assert (reader.read_ints(), reader.read_int_pairs()) == (ints, pairs)
    for got, wanted in (reader.read_vector(), matrix[:, 0]), (reader.read_matrix(), matrix.T):
        assert got.dtype == (matrix.dtype if binary else np.float64) and got.flags.writeable
        np.testing.assert_allclose(got, wanted.astype(float), rtol=0 if binary else 5.1e-7)
    assert (reader.read_matrix().shape, reader.read_vector().shape) == ((0, 0), (0,))
    assert reader.at_end() and reader.peek_token() == ""


def test_lines_inside_a_binary_file():
    reader = Reader.from_bytes(b"\0B<Nnet3> \ninput-node dim=2\r\n\n<Next> ")
    assert [reader.token(), reader.line(), reader.line(), reader.line()] == ["<Nnet3>", "", "input-node dim=2", ""]


@pytest.mark.parametrize("source", [io.BytesIO, Trickle])
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "x: the file is empty"),
        (b"\xef\xbb\xbf\r\n", "x: the file is empty"),
        (b"\n[\n 1 2 3\n 4 5\n 6 7 8 ]", "x: line 4: row 2 of a matrix has 2 values, but row 1 has 3"),
        (b"[ 1 2\n 3 1,5 ]", "line 2: row 2 of a matrix: '1,5' is not a number"),
        (b"[ 1 2\n 3", "no closing"),
        (b"\0BFV \4\0\0\0\0", "byte 2: expected a matrix, found a vector"),
        (b"\0BFM " + struct.pack("<bibi", 4, -1, 4, 2), "negative"),
        (b"\0BFM " + struct.pack("<bibi", 4, 2**31 - 1, 4, 2**31 - 1), "too large"),
        (b"\0BDM " + struct.pack("<bibi", 4, 2**20, 4, 2**10) + bytes(99), "truncated"),
        (b"\0BCM " + struct.pack("<ffii", 0, 1, 2**20, 2**10), "truncated"),
    ],
)
def test_bad_matrices(source, data, message):
    with pytest.raises(FormatError, match=message):
        Reader.open(source(data), "x").read_matrix()


@pytest.mark.parametrize(("name", "pdfs"), [("plain", 5), ("chain", 4)])
def test_transition_models_are_written_as_kaldi_does(name, pdfs):
    def copy(data, binary):
        file, model = io.BytesIO(), TransitionModel.read(Reader.from_bytes(data))
        assert model.num_pdfs == pdfs
        model.write(Writer.open(file, binary))
        return file.getvalue()

    binary, text = (DATA / f"{name}.trans").read_bytes(), (DATA / f"{name}.trans.txt").read_bytes()
    assert copy(binary, True) == binary
    assert copy(binary, False) == copy(copy(text, True), False) == text


@pytest.mark.parametrize(
    ("start", "kind"),
    [
        ((DATA / "plain.trans").read_bytes() + b"<DIMENSION> ", "a GMM model"),
        (b"\0B<Nnet3> \n", "an nnet3 model"),
        (b"<Nnet> <NumComponents> 2", "an nnet2 model"),
        (b"<Nnet> \n<AffineTransform>", "an nnet1 model"),
        ((DATA / "feats.ark").read_bytes(), "an archive"),
        ((DATA / "soft.egs").read_bytes(), "an archive of egs"),
        (b"\xafnnet-checkpoint\x01", "an nnet checkpoint"),
        (b"\x08\x08\x12\x04nnet", "an ONNX model"),
        (b"# net\ninput-node name=input", "config text"),
        (b"utt my feats.ark:17\n", "an scp file"),
        (b"hello", None),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_kinds_of_file(start, kind):
    assert describe(start) == kind


def test_config_values():
    line = ConfigLine.parse("node input=Append(a, Offset(b, -1))\tsub='dim=2 x=3' empty= path=a=b dim=1 dim=2")
    assert line.first == "node"
    assert line.values == {
        "input": "Append(a, Offset(b, -1))",
        "sub": "dim=2 x=3",
        "empty": "",
        "path": "a=b",
        "dim": "1",
    }
    assert (line.take("dim", to_int), line.take("absent", to_int, None)) == (1, None)
    assert ConfigLine.parse("dim=3").first == ""
    assert (to_ints("-1,0:3"), to_ints(""), to_bool("True"), to_float("1e-3")) == ([-1, 0, 3], [], True, 0.001)


def test_config_as_windows_saves_it(tmp_path):
    (tmp_path / "c").write_bytes("\ufeff# note\r\n\r\n\tnode\tname=é # why\r\nnode dim=2".encode())
    lines = read_config(tmp_path / "c")
    assert [(line.place[-3:], line.values) for line in lines] == [("c:3", {"name": "é"}), ("c:4", {"dim": "2"})]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("node dim=two", "c:2: dim=two: expected an integer"),
        ("node dim=99999999999", "32 bits"),
        ("node dim=1 scale=nan", "finite"),
        ("node dim=1 scael=1", "c:2: unknown key 'scael'; did you mean 'scale'"),
        ("node dimm=1", "dim= is required; is it misspelt as 'dimm'"),
        ("node dim = 1", "expected key=value"),
        ("node dim='1", "no closing quote"),
    ],
)
def test_bad_config_lines(text, message):
    with pytest.raises(ConfigError, match=message):
        [line] = parse_config("\n" + text, "c")
        line.take("dim", to_int), line.take("scale", to_float, 1.0)
        line.finish()


@given(st.text("ab=' \"\t\n#,-1é", max_size=30))
def test_any_config_text_is_parsed_or_refused(text):
    try:
        lines = parse_config(text, "c")
    except ConfigError as error:
        assert str(error).startswith("c:")
    else:
        assert all(
            f"{key}=" in line.text and value in line.text for line in lines for key, value in line.values.items()
        )
