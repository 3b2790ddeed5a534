import io
import os
import random
import re
import subprocess
import tracemalloc
import wave
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nnet.errors import ConfigError, FormatError, NnetError
from nnet.formats.egs import NnetIo, read_example, write_example
from nnet.formats.io.compressed import decompress
from nnet.formats.io.stream import Reader, Writer
from nnet.formats.sparse import SparseMatrix
from nnet.formats.tables.table import RandomAccessTable, TableWriter, read_table
from nnet.formats.transitions import TransitionModel

pytestmark = pytest.mark.filterwarnings("error")  # a leaked file or a numpy warning is a failure

DATA = Path(__file__).parents[1] / "data" / "formats"
PAIRS = [
    ("matrix", "feats.ark", "feats.txt"),
    ("vector", "vectors.ark", "vectors.txt"),
    ("ints", "ali.ark", "ali.txt"),
    ("posterior", "post.ark", "post.txt"),
    ("example", "soft.egs", "soft.egs.txt"),
]
FILES = [(kind, name) for kind, *names in PAIRS for name in names]
FILES += [("matrix", "compressed1.ark"), ("matrix", "compressed5.ark"), ("example", "compressed.egs")]
M10X4 = 10.0 * np.arange(10)[:, None] + np.arange(4)


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("NNET_ALLOW_PIPES", raising=False)


def stored(name):
    return (DATA / name).read_bytes()


def plain(value):
    if isinstance(value, SparseMatrix):
        value = value.to_dense()
    if isinstance(value, list | tuple):
        return [plain(part) for part in value]
    return value.tolist() if isinstance(value, np.ndarray) else value


def load(rspecifier, kind="matrix", **options):
    return {key: plain(value) for key, value in read_table(rspecifier, kind, **options)}


def load_by_key(rspecifier, kind="matrix"):
    with RandomAccessTable(rspecifier, kind) as table:
        return {key: plain(table[key]) for key in reversed(table.keys())}


def save(wspecifier, entries, **options):
    with TableWriter(wspecifier, **options) as table:
        for key, value in entries:
            table.write(key, value)


def archive(data):
    Path("in").write_bytes(data if isinstance(data, bytes) else data.encode())
    return "ark:in"


def copied(name, kind, options="ark", **more):
    save(f"{options}:out", read_table(DATA / name, kind), **more)
    return Path("out").read_bytes()


def test_the_stored_files_are_kaldis(kaldi):
    folder = os.environ["KALDI_BIN"].split(":")[0]
    subprocess.run(["bash", DATA / "make.sh"], env=os.environ | {"KALDI_BIN": folder}, check=True, capture_output=True)
    assert len(made := os.listdir()) > 20
    assert [name for name in made if Path(name).read_bytes() != stored(name)] == []


@pytest.mark.parametrize(("kind", "binary", "text"), PAIRS)
def test_copies_have_kaldis_bytes(kind, binary, text):
    assert copied(binary, kind) == stored(binary)
    assert copied(binary, kind, "ark,t") == copied(text, kind, "ark,t") == stored(text)


@pytest.mark.parametrize(
    ("kind", "name"), [("matrix", "doubles.ark"), ("example", "one-hot.egs"), ("auto", "one-hot.ark")]
)
def test_binary_copies(kind, name):
    assert copied(name, kind) == stored(name)


@pytest.mark.parametrize("method", [1, 2, 3, 5])
def test_decompression_gives_kaldis_bits(method):
    assert copied(f"compressed{method}.ark", "matrix") == stored(f"expanded{method}.ark")


@given(st.integers(0, 1000), st.floats(-1e6, 1e6, width=32), st.floats(2**-20, 2**20, width=32))
def test_a_long_matrix_decompresses_to_the_bits_of_its_short_parts(seed, minimum, span):
    marks = np.sort(np.random.default_rng(seed).integers(1 << 16, size=4)).astype("<u2").view(np.uint8)
    codes = np.arange(256, dtype=np.uint8)

    def decompressed(part):
        return decompress("CM", minimum, span, len(part), 1, np.concatenate([marks, part]))

    assert np.array_equal(decompressed(codes), np.concatenate([decompressed(part) for part in np.split(codes, 16)]))


def test_compression_gives_kaldis_bytes():
    assert copied("feats.ark", "matrix", compress=True) == stored("compressed1.ark")
    assert copied("one-hot.egs", "example", compress=True) == stored("compressed.egs")


def test_compression_of_awkward_matrices_against_kaldi(kaldi):
    rng = np.random.default_rng(0)
    matrices = [np.zeros((20, 3)), np.full((9, 1), -7), np.eye(30), rng.normal(size=(500, 40)) * rng.gamma(1, 9, 40)]
    entries = [(f"m{number}", matrix.astype("f4")) for number, matrix in enumerate(matrices)]
    save("ark,scp:plain,scp", entries)
    save("ark:ours", entries, compress=True)
    assert kaldi("copy-feats", "--compress", "scp:scp", "ark:-").stdout == Path("ours").read_bytes()
    assert load("ark:ours") == load(archive(kaldi("copy-feats", "ark:ours", "ark:-").stdout))


def test_a_merged_example():
    (features, targets) = next(read_table(DATA / "one-hot.egs", "example"))[1]
    assert (features.name, targets.name, targets.features.shape) == ("input", "output", (8, 200))
    assert features.indexes.tolist() == [[n, t, 0] for n in range(2) for t in range(-1, 5)]
    assert targets.features.columns.tolist() == load(DATA / "ali.txt", "ints")["a"][:8]


@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0, 127]), st.integers(-130, 130), st.sampled_from([0, 0, 0, -1])), min_size=1
    ),
    st.lists(st.lists(st.tuples(st.integers(0, 9), st.sampled_from([1, -0.5])), max_size=2), min_size=1, max_size=3),
    st.booleans(),
)
def test_any_example_is_read_back(indexes, rows, binary):
    targets = SparseMatrix.from_rows(rows, 10)[np.arange(len(indexes)) % len(rows)]
    example, file = [NnetIo("output", np.array(indexes), targets)], io.BytesIO()
    write_example(Writer.open(file, binary), example)
    assert plain(read_example(Reader.from_bytes(file.getvalue()))) == plain(example)


def test_kaldi_reads_our_indexes(kaldi):
    indexes = np.array([[0, 124, 0], [0, 249, 0], [0, 125, 0], [127, 0, 0], [127, 0, 1], [127, -124, 1]])
    example = [("eg", [NnetIo("input", indexes, np.ones((6, 1)))])]
    save("ark:binary", example)
    save("ark,t:text", example)
    assert kaldi("nnet3-copy-egs", "ark:text", "ark:-").stdout == Path("binary").read_bytes()


@pytest.mark.parametrize(("kind", "name"), FILES)
def test_every_route_gives_the_same_values(kind, name):
    archive(stored(name))
    wanted = load("ark:in", kind)
    save("ark,scp,f" + ",t" * name.endswith("txt") + ":é x.ark,x.scp", read_table("ark:in", kind))
    for rspecifier in "ark:in", "ark:cat in |", "scp:x.scp", "scp,p:cat x.scp |":
        assert load(rspecifier, kind) == load_by_key(rspecifier, kind) == wanted


@pytest.mark.parametrize(("kind", "name"), [(kind, text) for kind, _, text in PAIRS])
def test_text_as_people_save_it(kind, name):
    text = re.sub(r"(?m)^([abc]) ", "\n\\1\t", stored(name).decode()).replace(" \n", "\n")
    archive("\ufeff" + text.replace("\n", "\r\n").rstrip())
    assert load("ark:in", kind) == load_by_key("ark:cat in |", kind) == load(DATA / name, kind)


def test_tokens_and_keys_in_any_script():
    save("ark:out", [("発話\u3000一", "диктор")])
    assert load("ark:out", "token") == {"発話\u3000一": "диктор"}


@pytest.mark.parametrize("read", [load, load_by_key])
def test_targets_are_recognised(read):
    for kind, name in FILES[:2] + FILES[4:8]:
        assert read(DATA / name, "auto") == load(DATA / name, kind)
    assert read(DATA / "labels.ark", "auto") == {"a": [12], "b": [5], "c": [260]}
    assert read(archive(b"a \0B\4\0\0\0\0b \0B\4\1\0\0\0"), "auto") == {"a": [0], "b": [1]}
    assert read(archive("a 3\nb 0"), "auto") == {"a": [3], "b": [0]}
    assert read(archive("a [ 1 0 ]\nb [ 0 1 ]"), "auto") == {"a": [[1, 0]], "b": [[0, 1]]}


@pytest.mark.parametrize("read", [load, load_by_key])
@pytest.mark.parametrize(("gap", "ending"), [(" ", ""), (" ", " "), (" ", "\t \r"), ("  ", ""), ("\t", " ")])
@pytest.mark.parametrize(
    ("a", "b", "wanted"),
    [
        ("[ 1 0 ]", "[ 0 1 ]", {"a": [[1, 0]], "b": [[0, 1]]}),
        ("[ 0 1 ]", "[ 1 0 ]", {"a": [[0, 1]], "b": [[1, 0]]}),
        ("[ 0 1 0 0 ]", "[ 0 0 0 1 ]", {"a": [[0, 1, 0, 0]], "b": [[0, 0, 0, 1]]}),
        ("[ 1 2 ]", "[ 3 4 ]", {"a": [[1, 2]], "b": [[3, 4]]}),
        ("[ 0 1 ]", "[ 0.5 0.5 ]", {"a": [[0, 1]], "b": [[0.5, 0.5]]}),
        ("[ 2 1 ]", "[ 0 1 ]", {"a": [[0, 0, 1]], "b": [[1]]}),
        ("[ 1 0 ]", "[ 0 1 ] [ 0 1 ]", {"a": [[0, 0]], "b": [[1], [1]]}),
        ("[ 1 0.5 ]", "[ 0 0.25 1 0.25 ]", {"a": [[0, 0.5]], "b": [[0.25, 0.25]]}),
    ],
)
def test_white_space_does_not_decide_between_rows_and_frames(read, gap, ending, a, b, wanted):
    assert read(archive(f"a{gap}{a}{ending}\nb{gap}{b}{ending}\n"), "auto") == wanted


@pytest.mark.parametrize("read", [load, load_by_key])
@pytest.mark.parametrize("ending", ["", " "])
def test_the_user_is_asked_where_rows_and_frames_are_both_plausible(read, ending):
    table = archive(f"a [ 2 1 ]{ending}\nb [ 1 0.5 ]{ending}\n")
    with pytest.raises(FormatError, match=r"in: targets such as '\[ 2 1 \]' can be read as .*--targets-type=dense"):
        read(table, "auto")
    assert read(table, "dense") == {"a": [[2, 1]], "b": [[1, 0.5]]}
    assert read(table, "posterior") == {"a": [[0, 0, 1]], "b": [[0, 0.5]]}


def test_frames_are_in_question_only_if_they_fit_the_output_as_rows():
    with RandomAccessTable(archive("a [ 0 1 ]\nb [ 2 1 ]\n"), "auto") as table:
        assert (table.kind, table.shape("b"), table.rows("b")) == ("posterior", (1, 3), 1)
        table.require_unambiguous(3)
        with pytest.raises(FormatError, match="say which"):
            table.require_unambiguous(2)
    for text, kind in ("a [ 0 1 ]\nb [ 1 1 ] [ 1 1 ]", "auto"), ("a [ 0 1 ]", "posterior"):
        with RandomAccessTable(archive(text), kind) as table:
            table.require_unambiguous(2)


@pytest.mark.parametrize("read", [load, load_by_key])
def test_labels_may_be_names(read):
    assert read(archive("a anna \r\nb 103-7\nc 話者"), "auto") == {"a": "anna", "b": "103-7", "c": "話者"}
    for text in "a 1\nb 1O", "a 1O\nb 1":
        with pytest.raises(FormatError, match=r"key 'b'.*--targets-type=names"):
            read(archive(text), "auto")
    with pytest.raises(FormatError, match="this is an scp file, not an archive"):
        read(archive("a ali.ark:2"), "auto")


@pytest.mark.parametrize("read", [load, load_by_key])
@pytest.mark.parametrize("location", ["in", "in:0", "cat in |"])
@pytest.mark.parametrize(
    ("data", "kind"),
    [*((stored(name), kind) for kind, name in FILES), (b"a 1 2\n", "auto"), (b"7 1 2\n8 3 4\n", "ints")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_script_line_that_names_a_whole_archive(read, location, data, kind, monkeypatch):
    monkeypatch.setenv("NNET_ALLOW_PIPES", "1")
    archive(data)
    Path("scp").write_text(f"u {location}\n")
    with pytest.raises(FormatError, match=r"scp: line 1: key 'u': .*: this is an archive"):
        read("scp:scp", kind)


@pytest.mark.parametrize("read", [load, load_by_key])
@pytest.mark.parametrize(
    ("rspecifier", "text"),
    [
        *((f"{form}:list", "u a.wav") for form in ("ark", "scp")),
        *((f"{form}:list", "u flac -c -d -s a.flac | sox - -t wav - |") for form in ("ark", "scp")),
        ("scp:list", "u /elsewhere/a.FLAC"),
        ("scp:list", "u recording"),
        ("scp:list", "u wavs.ark:2"),
        *((rspecifier, "") for rspecifier in ("a.wav", "ark:a.wav", "scp:a.wav", "ark:wavs.ark", "ark:cat a.wav |")),
    ],
)
def test_audio_given_as_features(read, rspecifier, text):
    with wave.open("a.wav", "wb") as file:
        file.setparams((1, 2, 8000, 0, "NONE", ""))
        file.writeframes(bytes(range(200)))
    Path("recording").write_bytes(Path("a.wav").read_bytes())
    Path("wavs.ark").write_bytes(b"u " + Path("a.wav").read_bytes())
    Path("list").write_text(text + "\n")
    with pytest.raises(NnetError, match=r"this is audio.*nnet-features makes features.*model folder"):
        read(rspecifier)


def test_a_command_that_makes_features_is_not_called_audio():
    Path("scp").write_text("u sox a.wav -t wav - | my-features |\n")
    with pytest.raises(FormatError, match="--allow-pipes"):
        load("scp:scp")


@pytest.mark.parametrize(
    ("text", "kind", "name"),
    [
        ("u [ 1 \u22122 ]", "matrix", "MINUS SIGN"),
        ("u [ 1\xa02 ]", "vector", "NO-BREAK SPACE"),
        ("u\xa0[ 1 2 ]", "matrix", "NO-BREAK SPACE"),
        ("u 1 \u20132", "ints", "EN DASH"),
        ("u \u22121", "auto", "MINUS SIGN"),
        ("u [ 1 1 ] [ \uff12 1 ]", "auto", "FULLWIDTH DIGIT TWO"),
    ],
)
def test_lookalikes_are_named(text, kind, name):
    with pytest.raises(FormatError, match=name):
        load(archive(text), kind)


def test_numpy_scalars_are_taken():
    save("ark:out", [(np.str_("u"), [np.int64(3), np.int64(1)])], compress=np.True_)
    assert load("ark:out", "ints", finite=np.True_, allow_pipes=np.False_) == {"u": [3, 1]}
    with pytest.raises(FormatError, match="too large"):
        SparseMatrix.one_hot(np.zeros(256), np.int32(1 << 24)).to_dense()


def test_ambiguous_targets_are_settled_by_the_rest_or_refused():
    save("ark,scp:out,scp", [("a", SparseMatrix.from_rows([[], []], 0)), ("b", SparseMatrix.one_hot([1], 2))])
    for rspecifier in "ark:out", "scp:scp", "ark:cat out |":
        assert load_by_key(rspecifier, "auto") == {"a": [[], []], "b": [[0, 1]]}
    with pytest.raises(FormatError, match="holds posteriors, but it began like integer vectors"):
        load("ark:out", "auto")


def test_posteriors_of_doubles():
    data = b"a \0B\4\1\0\0\0\4\1\0\0\0\4\2\0\0\0\x08" + np.float64(0.5).tobytes()
    assert load(archive(data), "posterior") == {"a": [[0, 0, 0.5]]}


@pytest.mark.parametrize("binary", ["b", "t"])
def test_a_sparse_matrix_reads_as_a_matrix(binary):
    save(f"ark,{binary}:out", [("u", SparseMatrix.one_hot([1, 0], 3))], kind="matrix")
    assert load("ark:out") == load("ark:out", "auto") == {"u": [[0, 1, 0], [1, 0, 0]]}


def ranged(text):
    save("ark:m 1.ark", [("u", M10X4)])
    Path("scp").write_bytes(f"\ufeff\r\nu\tm 1.ark:2[{text}] \r\n".encode())
    return "scp:scp"


@pytest.mark.parametrize(
    ("text", "wanted"),
    [("3:5", M10X4[3:6]), ("3:5,1:2", M10X4[3:6, 1:3]), (":,3:3", M10X4[:, 3:]), ("8:12,:", M10X4[8:])],
)
def test_a_range_includes_its_end(text, wanted):
    assert load(ranged(text)) == {"u": wanted.tolist()}
    with RandomAccessTable("scp:scp") as table:
        assert table.shape("u") == wanted.shape


@pytest.mark.parametrize("text", ["5:3", "0:13", "10:11", "0:1,0:4", "-1:2", "3", "", "0:1,0:1,0:1"])
def test_bad_ranges(text):
    with pytest.raises(FormatError, match="scp: line 2: key 'u': the range"):
        load(ranged(text))


@pytest.mark.parametrize("read", [load, load_by_key])
def test_commands_in_a_script_need_permission(read, monkeypatch):
    Path("scp").write_text("u touch ran; echo [ 1 2 ] |\n")
    with pytest.raises(FormatError, match=r"line 1.*--allow-pipes or NNET_ALLOW_PIPES=1"):
        read("scp,p:scp")
    assert not Path("ran").exists()
    assert load("scp:scp", allow_pipes=True) == {"u": [[1, 2]]}
    monkeypatch.setenv("NNET_ALLOW_PIPES", "1")
    assert read("scp:scp") == {"u": [[1, 2]]}


@pytest.mark.parametrize("read", [load, load_by_key])
def test_permissive_reading(read, caplog):
    archive(stored("feats.ark")[:-1])
    assert sorted(read("ark,p:in")) == ["a", "b"]
    Path("scp").write_text("gone absent:2\na in:2\nfar in:99999\n")
    assert list(read("scp,p:scp")) == ["a"]
    assert all(f"key '{key}'" in caplog.text for key in ("c", "gone", "far"))


@pytest.mark.parametrize("read", [load, load_by_key])
@pytest.mark.parametrize(
    ("data", "kind", "message"),
    [
        (b"", "matrix", "in: the table is empty"),
        (b"\xef\xbb\xbf\r\n", "ints", "no entries"),
        (stored("vectors.ark"), "matrix", "key 'a': byte 4: this table holds vectors, not matrices"),
        (stored("post.ark"), "ints", "holds posteriors, not integer vectors"),
        (stored("ali.ark"), "posterior", "holds integer vectors, not posteriors"),
        (stored("soft.egs"), "matrix", "holds nnet3 egs"),
        (b"a \0B<Nnet3ChainEg> <NumInputs> ", "example", r"chain \(LF-MMI\) egs"),
        (stored("plain.trans") + b"<DIMENSION> ", "matrix", "this is a GMM model, not an archive"),
        (b"a feats.ark:2\n", "matrix", "this is an scp file, not an archive"),
        (b"\x1f\x8b\x08\0", "matrix", "gzip"),
        (stored("feats.ark")[:-1], "matrix", "key 'c': byte 187: a 260 x 2 matrix needs 2080 bytes"),
        (stored("ali.ark")[:70], "ints", "truncated"),
        (b"a \0B\4\xff\xff\xff\xff\4", "ints", "negative"),
        (b"u [\n 1 2 3\n 4 5\n 6 7 8 ]", "matrix", "key 'u': line 3: row 2 of a matrix has 2 values, but row 1 has 3"),
        (b"u [ 1 2\n 3 nan ]", "matrix", "key 'u': row 2, column 2 is NaN"),
        (b"u [ 1 -inf ]", "vector", "element 2 is infinity"),
        (b"u [ 1e39 ]", "vector", "infinity as a float32"),
        (b"u [ 1 1 ] [ 2 nan ]", "auto", "row 2 is NaN"),
        (b"u [ 1 1 ] [ -2 1 ]", "posterior", "row 2 has label -2"),
        (b"u [ 1 ] [ 1 ]", "posterior", "labels and weights"),
        (b"u rows=1 dim=2 [ 2 1 ]", "matrix", "out of the range 0 to 1"),
        (b"1 2\r3 4\r", "ints", "bare carriage return"),
        (b"u [\r 1 2\r 3 ]", "matrix", "row 2 of a matrix has 1 values"),
        (b"u 1 2.5", "ints", "integer, found '2.5'"),
        (b"u 1\nv [ 1 1 ] [ 1 1 ]", "auto", "expected integer vectors, found posteriors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_tables(read, data, kind, message):
    with pytest.raises(FormatError, match=message):
        read(archive(data), kind)


@pytest.mark.parametrize(
    ("rspecifier", "message"),
    [
        ("feats.scp", "'scp:feats.scp'"),
        ("ark,x:in", "unknown option 'x'"),
        ("ark,scp:a,b", "expected ark: or scp:"),
        ("ark:", "ARK_FILE"),
        ("scp:in", "this is an archive, not an scp file"),
        ("scp:echo u - |", "cannot point to standard input"),
        ("ark:cat in; exit 2 |", "exit status 2"),
        ("ark:head -c 30 in; exit 2 |", "exit status 2"),
    ],
)
def test_bad_specifiers(rspecifier, message):
    archive(stored("feats.ark"))
    for read in load, load_by_key:
        with pytest.raises(NnetError, match=message):
            read(rspecifier)


def test_lookup_by_speaker():
    Path("utt2spk").write_text("u1 b\nu2 nobody\n")
    with RandomAccessTable(DATA / "compressed1.ark", utt2spk="ark:utt2spk") as table:
        assert (table.keys(), table.rows("u1"), table["u1"].shape) == (["u1"], 5, (5, 2))
        assert "b" not in table and table.get("u2") is None
        with pytest.raises(FormatError, match="no key 'nobody', the speaker of 'u2'"):
            table["u2"]


def test_promises_of_order_on_a_stream():
    archive("a 1\nc 2\nd 3\nb 4\n")
    with RandomAccessTable("ark,s,cs:cat in |", "ints") as table:
        assert ("b" in table, table["c"], table["c"]) == (False, [2], [2])
        with pytest.raises(ConfigError, match="'a' was asked for after 'c'"):
            table["a"]
        with pytest.raises(FormatError, match="'b' follows 'd'"):
            table["e"]
    with RandomAccessTable("ark,o:cat in |", "ints") as table:
        assert [table[key] for key in "cabd"] == [2, 1, 4, 3]
    with pytest.raises(FormatError, match="exit status 2"), RandomAccessTable("ark:cat in; exit 2 |", "ints") as table:
        table["a"]
    with pytest.raises(FormatError, match="key 'a' occurs twice"):
        RandomAccessTable(archive("a 1\na 2"), "ints")


def peak_memory(action):
    tracemalloc.start()
    try:
        action()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("rspecifier", ["ark:big", "scp:scp", "ark:cat big |", "ark,s,cs:cat big |"])
def test_memory_does_not_grow_with_the_archive(rspecifier):
    keys = [f"{number:03}" for number in range(200)]
    save("ark,scp:big,scp", ((key, np.ones((1000, 25), "f4")) for key in keys))  # 20 MB

    def read():
        assert sum(len(value) for _, value in read_table(rspecifier)) == 200_000
        with RandomAccessTable(rspecifier) as table:
            assert sum(len(table[key]) for key in (keys if "cs" in rspecifier else keys[::-1])) == 200_000

    assert peak_memory(read) < 3e6


def test_a_large_matrix_is_written_with_no_copy_and_read_with_one():
    matrix = np.random.default_rng(0).random((5000, 1000), "f4")
    assert peak_memory(lambda: save("ark:big", [("u", matrix)])) < 0.05 * matrix.nbytes
    assert peak_memory(lambda: list(read_table("ark:big"))) < 1.05 * matrix.nbytes
    assert np.array_equal(dict(read_table("ark:cat big |"))["u"], matrix)


@pytest.mark.parametrize(
    ("key", "value"), [("two words", M10X4), ("", M10X4), ("v", np.ones((1, 1, 1))), ("v", [2**31])]
)
def test_a_failed_table_leaves_the_old_files(key, value):
    save("ark,scp:out,scp", [("old", M10X4)])
    with TableWriter("ark,scp:out,scp") as table:
        table.write("u", M10X4)
        with pytest.raises(FormatError, match="out: "):
            table.write(key, value)
    assert (list(load("scp:scp")), list(load("ark:out")), len(os.listdir())) == (["old"], ["old"], 2)


def test_writing_in_place_to_a_command_and_through_a_script():
    save("ark:out", [("u", M10X4)])
    save("ark,t:out", ((key, -value) for key, value in read_table("ark:out")))
    save("ark:| gzip > out.gz", read_table("ark:out"))
    Path("scp").write_text("u u.mat\n")
    save("scp:scp", read_table("ark:gunzip -c out.gz |"))
    assert load("scp:scp") == {"u": (-M10X4).tolist()}
    with pytest.raises(FormatError, match="no line for key 'v'"):
        save("scp:scp", [("v", M10X4)])


def mutated(data, rng):
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        at = rng.randrange(min(len(data), rng.choice([40, 400, 4000])) + 1)
        pieces = [
            b"",
            rng.randbytes(1),
            b"\xff\xff\xff\x7f",
            b"\xff" * 4,
            bytes(4),
            b"\n",
            b" ] ",
            b"[",
            b"9" * 11,
            b"-",
        ]
        piece = rng.choice(pieces)
        data[at : at + rng.choice([len(piece), len(piece), 0, 1, 9999])] = piece
    return bytes(data)


def test_damaged_files_raise_only_our_errors():
    rng, refused = random.Random(0), 0
    save("ark,scp:good,scp", [("u", M10X4)])
    samples = [("ark:in", kind, stored(name)) for kind, name in FILES]
    samples += [("scp:in", "matrix", b"u good:2[1:3,0:1]\nv good:2\n"), ("ark:in", "token", b"a x\nb y\n")]
    count = int(os.environ.get("NNET_FUZZ", 1000))
    for _ in range(count):
        rspecifier, kind, data = rng.choice(samples)
        archive(mutated(data, rng))
        kind = rng.choice([kind, kind, "auto"])
        with suppress(NnetError), RandomAccessTable(rspecifier, kind) as table:
            table.rows(table.keys()[-1])
        with suppress(NnetError):
            TransitionModel.read(
                Reader.from_bytes(mutated(stored(rng.choice(["plain.trans", "chain.trans.txt"])), rng))
            )
        try:
            list(read_table(rspecifier, kind))
        except NnetError:
            refused += 1
    assert count / 2 < refused < count
