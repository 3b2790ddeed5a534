import io
import mmap
import struct
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet.errors import FormatError
from nnet.formats.fst import Fst, read_embedded_fst, read_fst, read_fst_symbols, write_embedded_fst, write_fst
from nnet.formats.fst.header import FstHeader, read_symbol_file, write_fst_header
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.tables.table import TableWriter, read_table
from nnet.formats.transitions import TransitionModel

pytestmark = pytest.mark.filterwarnings("error")

DATA = Path(__file__).parents[1] / "data" / "formats"
SAMPLES = ["vector", "const", "const-aligned", "compact", "compact-aligned"]
INF = float("inf")


def stored(name):
    return (DATA / "chain" / f"{name}.fst").read_bytes()


def plain(fst):
    arcs = zip(*(column.tolist() for column in (fst.source, fst.nextstate, fst.ilabel, fst.olabel, fst.weight)))
    return fst.start, fst.final.tolist(), list(arcs)


def random_fst(states, arcs, seed=0, acceptor=False):
    rng = np.random.default_rng(seed)
    source, nextstate = rng.integers(states, size=(2, arcs))
    ilabel, olabel = rng.integers(50, size=(2, arcs))
    weight, final = rng.integers(-8, 8, arcs) / 4, rng.choice([INF, INF, 0, 1.5], states)
    return Fst.from_arcs(rng.integers(states), final, source, ilabel, ilabel if acceptor else olabel, weight, nextstate)


@pytest.mark.parametrize("name", SAMPLES)
def test_each_layout_gives_the_arcs_that_were_compiled(name):
    fst = read_fst(DATA / "chain" / f"{name}.fst")
    arcs = [(0, 0, 2, 0, -1.25), (0, 3, 7, 7, 2), (2, 0, 1, 2, 0.5), (2, 1, 0, 7, 0)]
    if name.startswith("compact"):
        arcs = [(source, to, label, label, cost) for source, to, label, _, cost in arcs]
    assert plain(fst) == (2, [0, 0.75, INF, INF], arcs)
    assert fst.first_arc.tolist() == [0, 2, 2, 4, 4]
    assert fst.input_symbols == fst.output_symbols == {0: "<eps>", 1: "a", 2: "ü", 7: "c"}


@given(st.integers(1, 30), st.integers(0, 90), st.integers(0, 99), st.sampled_from(["vector", "compact", "text"]))
def test_what_is_written_reads_back_and_leaves_what_follows(states, arcs, seed, form):
    fst, file = random_fst(states, arcs, seed, acceptor=form == "compact"), io.BytesIO()
    write_embedded_fst(Writer(file, form != "text"), fst, compact=form == "compact")
    reader = Reader(io.BytesIO(file.getvalue() + b"<Next> "), "x", form != "text")
    assert plain(read_embedded_fst(reader)) == plain(fst)
    assert reader.token() == "<Next>"


def test_an_fst_of_many_blocks_reads_from_a_file_and_from_a_pipe(tmp_path):
    fst = random_fst(30_000, 100_000)
    write_fst(tmp_path / "big.fst", fst)
    assert plain(read_fst(tmp_path / "big.fst")) == plain(read_fst(f"cat {tmp_path}/big.fst |")) == plain(fst)


def test_a_vector_fst_need_not_give_its_number_of_states():
    data = stored("vector").replace(struct.pack("<qq", 2, 4), struct.pack("<qq", 2, -1), 1)
    assert data != stored("vector")
    assert plain(read_fst(io.BytesIO(data))) == plain(read_fst(io.BytesIO(stored("vector"))))


def test_openfst_reads_ours_and_a_large_const_fst_is_mapped(kaldi, tmp_path):
    fst = random_fst(1000, 70_000)
    write_fst(tmp_path / "vector.fst", fst)
    kaldi("fstconvert", "--fst_type=const", tmp_path / "vector.fst", tmp_path / "const.fst")
    const = read_fst(tmp_path / "const.fst")
    assert plain(const) == plain(fst)
    assert isinstance(const.weight.base.base.obj, mmap.mmap)

    write_fst(tmp_path / "symbols.fst", read_fst(DATA / "chain/const.fst"))
    assert kaldi("fstprint", tmp_path / "symbols.fst").stdout == kaldi("fstprint", DATA / "chain/const.fst").stdout


@pytest.mark.parametrize("name", SAMPLES)
def test_every_truncation_is_refused(name):
    data = stored(name)
    for size in range(len(data)):
        with pytest.raises(FormatError, match=r"^<file object>: "):
            read_fst(io.BytesIO(data[:size]))


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (b"vector", b"vectra", "an FST of type 'vectra'"),
        (b"standard", b"lattice4", "arcs are of type 'lattice4'"),
        (struct.pack("<fi", 2, 3), struct.pack("<fi", 2, 4), "leads outside its 4 states"),
        (struct.pack("<fi", 2, 3), struct.pack("<fi", 2, -1), "leads outside its 4 states"),
        (struct.pack("<fi", 2, 3), struct.pack("<fi", np.nan, 3), "a cost is NaN"),
        (struct.pack("<ii", 7, 7), struct.pack("<ii", 7, -7), "negative label"),
        (struct.pack("<qq", 2, 4), struct.pack("<qq", 4, 4), "starts in state 4"),
    ],
)
def test_damage_is_named(old, new, message):
    with pytest.raises(FormatError, match=message):
        read_fst(io.BytesIO(stored("vector").replace(old, new, 1)))


@pytest.mark.parametrize("form", ["ark", "ark,t"])
def test_tables_of_fsts_pass_through_kaldi(kaldi, form, tmp_path):
    fsts = {"a": random_fst(5, 20), "b": random_fst(3, 4, seed=1)}
    with TableWriter(f"{form}:{tmp_path}/ours") as table:
        for key, fst in fsts.items():
            table[key] = fst
    kaldi("fstcopy", f"ark:{tmp_path}/ours", f"{form}:{tmp_path}/kaldis")
    assert [(key, plain(fst)) for key, fst in read_table(tmp_path / "kaldis", "fst")] == [
        (key, plain(fst)) for key, fst in fsts.items()
    ]


def test_a_lookahead_fst_gives_the_const_fst_inside_it():
    outer = io.BytesIO()
    write_fst_header(Writer(outer, True), FstHeader("olabel_lookahead", -1, 0, 0, 0))
    data = outer.getvalue() + struct.pack("<i", 446681434) + stored("const") + b"tables"
    assert plain(read_fst(io.BytesIO(data))) == plain(read_fst(io.BytesIO(stored("const"))))


def test_symbols_come_from_the_header_of_any_layout_or_from_a_text():
    symbols = {0: "<eps>", 1: "a", 2: "ü", 7: "c"}
    assert read_fst_symbols(io.BytesIO(stored("const").replace(b"const", b"ngram"))) == (symbols, symbols)
    assert read_symbol_file(io.BytesIO("\ufeff<eps> 0\r\na\t1 \r\n\r\nü  2\nc 7".encode())) == symbols
    with pytest.raises(FormatError, match="line 2: expected a symbol and its number, found 'b'"):
        read_symbol_file(io.BytesIO(b"a 1\nb\n"))


def test_a_file_of_another_kind_is_named():
    with pytest.raises(FormatError, match=r"chain\.trans: this is a Kaldi acoustic model, not a binary FST"):
        read_fst(DATA / "chain.trans")


@pytest.mark.parametrize("name", ["plain", "chain"])
def test_transition_ids_mean_what_they_mean_to_kaldi(kaldi, name, tmp_path):
    path = DATA / f"{name}.trans"
    model = TransitionModel.read(Reader.from_bytes(path.read_bytes()))
    every_id = np.arange(1, model.num_transition_ids + 1)
    alignment = f"a {' '.join(map(str, every_id))}\n".encode()
    pdfs = kaldi("ali-to-pdf", path, "ark:-", "ark,t:-", input=alignment).stdout.split()[1:]
    assert model.ids.pdf[every_id].tolist() == list(map(int, pdfs))

    (tmp_path / "phones").write_text("".join(f"{phone} {phone}\n" for phone in range(max(model.topology.entry_of) + 1)))
    expected = []
    for words in map(bytes.split, kaldi("show-transitions", tmp_path / "phones", path).stdout.splitlines()):
        if words[0] == b"Transition-state":
            phone, state = int(words[4]), int(words[7])
        else:
            expected.append((phone, state, state if words[-1] == b"[self-loop]" else int(words[-1][:-1])))
    assert list(zip(model.ids.phone, model.ids.hmm_state, model.ids.next_hmm_state))[1:] == expected


def test_transition_ids_of_a_chain_topology():
    text = b"""<TransitionModel> <Topology> <TopologyEntry> <ForPhones> 1 2 </ForPhones>
        <State> 0 <ForwardPdfClass> 0 <SelfLoopPdfClass> 1 <Transition> 0 0.5 <Transition> 1 0.5 </State>
        <State> 1 </State> </TopologyEntry> </Topology> <Tuples> 2  1 0 0 1  2 0 2 3 </Tuples>
        <LogProbs> [ 0 -0.7 -0.7 -0.7 -0.7 ] </LogProbs> </TransitionModel>"""
    ids = TransitionModel.read(Reader.from_bytes(text)).ids
    assert ids.pdf.tolist() == [-1, 1, 0, 3, 2]
    assert ids.phone.tolist() == [0, 1, 1, 2, 2]
    assert ids.transition_state.tolist() == [-1, 0, 0, 1, 1]
    assert ids.is_self_loop.tolist() == [False, True, False, True, False]
    assert ids.is_final.tolist() == [False, False, True, False, True]
