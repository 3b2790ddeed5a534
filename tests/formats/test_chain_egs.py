import io
import os
import re
import struct
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from nnet.errors import FormatError
from nnet.formats import chain_egs
from nnet.formats.chain_egs import ChainExample, read_chain_example
from nnet.formats.fst.lists import FstList
from nnet.formats.io.stream import Reader
from nnet.formats.tables.table import RandomAccessTable, TableWriter, read_table

pytestmark = pytest.mark.filterwarnings("error")

DATA = Path(__file__).parents[1] / "data" / "formats" / "chain"
SAMPLES = [f"{kind}{merged}.cegs" for kind in ("constrained", "unconstrained", "e2e") for merged in ("", "-merged")]


def read(path):
    return dict(read_table(Path(path), "chain"))


def write(wspecifier, examples, **options):
    with TableWriter(wspecifier, **options) as table:
        for key, example in examples.items():
            table[key] = example


def first_value(name):
    return (DATA / name).read_bytes().split(b" ", 1)[1].partition(b"</Nnet3ChainEg> ")[0] + b"</Nnet3ChainEg> "


def parse(data):
    return read_chain_example(Reader.from_bytes(data))


def test_the_stored_files_are_kaldis(kaldi, tmp_path):
    environment = os.environ | {"KALDI_BIN": os.environ["KALDI_BIN"].split(":")[0]}
    subprocess.run(
        ["bash", DATA.parent / "make_chain.sh"], cwd=tmp_path, env=environment, check=True, capture_output=True
    )
    assert sorted(os.listdir(tmp_path)) == sorted(os.listdir(DATA))
    for name in set(SAMPLES) - {"unconstrained.cegs"}:  # whose alignment Kaldi draws at random, with no seed
        assert (tmp_path / name).read_bytes() == (DATA / name).read_bytes(), name


@pytest.mark.parametrize("name", SAMPLES)
@pytest.mark.parametrize("suffix", ["", ".txt"])
def test_binary_and_text_are_written_as_kaldis_text(name, suffix, tmp_path):
    write(f"ark,t:{tmp_path}/text", read(DATA / f"{name}{suffix}"))
    assert (tmp_path / "text").read_text() == (DATA / f"{name}.txt").read_text()


@pytest.mark.parametrize("name", SAMPLES)
def test_kaldi_reads_our_binary(kaldi, name, tmp_path):
    write(f"ark:{tmp_path}/ours", read(DATA / name))
    text = kaldi("nnet3-chain-copy-egs", f"ark:{tmp_path}/ours", "ark,t:-").stdout
    assert text == (DATA / f"{name}.txt").read_bytes()


def test_the_fields_of_each_kind():
    (merged,) = read(DATA / "constrained-merged.cegs").values()
    (output,) = merged.outputs
    supervision = output.supervision
    assert merged.inputs[0].features[1].tolist() == pytest.approx([1, -0.1])
    assert output.indexes[:4].tolist() == [[0, 0, 0], [1, 0, 0], [0, 3, 0], [1, 3, 0]]
    assert output.deriv_weights[:4].tolist() == pytest.approx([0.2, 1, 0.4, 1])
    assert (supervision.weight, supervision.num_sequences, supervision.frames_per_sequence) == (1, 2, 8)
    assert (supervision.label_dim, supervision.e2e, len(supervision.fsts)) == (6, False, 1)

    halved = first_value("constrained.cegs.txt").replace(b"<Weight> 1", b"<Weight> 0.5")
    assert parse(halved).outputs[0].supervision.weight == 0.5
    assert len(parse(first_value("unconstrained.cegs")).outputs[0].supervision.alignment_pdfs) == 8
    supervision = parse(first_value("e2e-merged.cegs")).outputs[0].supervision
    assert (supervision.e2e, len(supervision.fsts), supervision.alignment_pdfs) == (True, 2, None)


def test_several_outputs_compression_and_a_script(tmp_path):
    one, other = parse(first_value("constrained.cegs")), parse(first_value("e2e.cegs"))
    both = ChainExample(one.inputs, [one.outputs[0], replace(other.outputs[0], name="output-2", deriv_weights=None)])
    write(f"ark,scp:{tmp_path}/ark,{tmp_path}/scp", {"a": one, "b": both}, compress=True)
    with RandomAccessTable(f"scp:{tmp_path}/scp", "chain") as table:
        got = table["b"]
    assert [(output.name, output.supervision.e2e) for output in got.outputs] == [("output", False), ("output-2", True)]
    assert got.outputs[1].deriv_weights is None
    assert b"CM " in (tmp_path / "ark").read_bytes()
    np.testing.assert_allclose(got.inputs[0].features, one.inputs[0].features, atol=0.1)


def test_older_encodings():
    def weights_of(data, encoding):
        older = re.sub(rb"<DW2> .*(?=</NnetChainSup>)", lambda _: encoding, data, flags=re.DOTALL)
        return parse(re.sub(rb"<End2End> F ?", b"", older)).outputs[0].deriv_weights

    binary, text = first_value("constrained.cegs"), first_value("constrained.cegs.txt")
    as_bytes = b"<DW> " + struct.pack("<bi8B", 1, 8, 0, 51, *[255] * 6)
    assert weights_of(binary, as_bytes).tolist() == pytest.approx([0, 0.2, *[1] * 6])
    assert weights_of(text, b"<DW> [ 0 0.2 1 1 1 1 1 1 ]\n").tolist() == pytest.approx([0, 0.2, *[1] * 6])
    assert weights_of(binary, b"") is weights_of(text, b"") is None


def test_text_with_crlf_and_trailing_spaces_reads_the_same(tmp_path):
    clean = (DATA / "e2e-merged.cegs.txt").read_bytes()
    (tmp_path / "saved").write_bytes(b"\xef\xbb\xbf" + clean.replace(b"\n", b" \r\n"))
    write(f"ark,t:{tmp_path}/text", read(tmp_path / "saved"))
    assert (tmp_path / "text").read_bytes() == clean


def test_ordinary_and_chain_egs_are_not_taken_for_each_other():
    with pytest.raises(FormatError, match=r"soft\.egs: .* holds nnet3 egs, not chain \(LF-MMI\) egs"):
        read(DATA.parent / "soft.egs")
    with pytest.raises(FormatError, match=r"e2e\.cegs: .* holds chain \(LF-MMI\) egs, not nnet3 egs"):
        list(read_table(DATA / "e2e.cegs", "example"))


@pytest.mark.parametrize("name", ["constrained.cegs", "e2e-merged.cegs", "unconstrained.cegs.txt"])
def test_truncation_is_refused(name):
    data = first_value(name)
    for size in range(1, len(data) - 1, 7):
        with pytest.raises(FormatError, match=r"^cut: (byte|line) \d+: "):
            read_chain_example(Reader.open(io.BytesIO(data[:size]), "cut"))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"<LabelDim> 6", b"<LabelDim> 5", "the label 6, which is out of the range 1 to 5"),
        (b"<FramesPerSeq> 8", b"<FramesPerSeq> 7", "8 indexes, but 1 sequences of 7 frames"),
        (b"<Weight> 1", b"<Weight> nan", "has the weight nan"),
        (b"[ 0.2 0.4", b"[ 0.4", "8 indexes, but 7 derivative weights"),
        (b"[ 0.2 0.4", b"[ -0.2 0.4", "derivative weight that is negative"),
        (b"<I1> 0 21 0 <Sup", b"<I1> 0 22 0 <Sup", "not evenly spaced"),
        (b"\n0\t1\t", b"\n0\t2000000000\t", "a state numbered 2000000000"),
    ],
)
def test_damage_is_named(old, new, message):
    with pytest.raises(FormatError, match=message):
        parse(first_value("constrained.cegs.txt").replace(old, new, 1))


def graphs_or_error(data):
    try:
        graphs = parse(data).outputs[0].supervision.fsts
    except FormatError as error:
        return str(error)
    return [[np.asarray(value).tolist() for value in vars(graph).values()] for graph in graphs]


def test_graphs_that_are_read_at_once_are_those_read_one_by_one(monkeypatch):
    """So too with each byte of them damaged in two ways, when the error must be the same."""
    data = first_value("e2e-merged.cegs")
    assert isinstance(parse(data).outputs[0].supervision.fsts, FstList)
    places = range(data.index(b"<Fsts> ") + 7, data.index(b"</Fsts>"))
    files = [data, *(data[:at] + bytes([data[at] ^ bits]) + data[at + 1 :] for at in places for bits in (1, 0x80))]
    at_once = list(map(graphs_or_error, files))
    monkeypatch.setattr(chain_egs, "read_compact_list", lambda reader, count: None)
    assert at_once == list(map(graphs_or_error, files))
