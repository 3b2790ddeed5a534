"""What is fuzzed: each parser, with the first use of what it read, and whole programs. Run in samples.py's folder."""

import contextlib
import io
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from support.fuzzing.mutations import mutated, with_a_changed_value
from support.fuzzing.samples import DATA, MODELS, SAMPLES

import nnet
from nnet import xconfig
from nnet.cli import run
from nnet.cli.parsing.conf import read_conf, read_config_file
from nnet.cli.programs import train_conf
from nnet.components import Component
from nnet.corpora.corpus import read_corpus
from nnet.corpora.problems import Problems
from nnet.finetuning.records import RunRecords
from nnet.formats.fst import read_fst
from nnet.formats.fst.header import read_symbol_file
from nnet.formats.io.files import read_matrix, read_object, read_vector
from nnet.formats.io.stream import decode
from nnet.formats.tables.specifiers import parse_rspecifier, parse_wspecifier
from nnet.formats.text.config import read_config
from nnet.formats.transitions import TransitionModel
from nnet.formats.tree import read_tree
from nnet.graph.descriptor_parser import parse_descriptor
from nnet.graph.edits.directives import read_edits
from nnet.optim import DropoutSchedule
from nnet.speech import FbankOptions, MfccOptions, find_recordings, read_audio, read_folder
from nnet.speech.audio.recordings import read_utt2spk
from nnet.speech.confs import read_options
from nnet.speech.features.tables import FeatureTableOptions, _read_warps
from nnet.speech.folders.layouts import find_layout
from nnet.speech.folders.options import FileOptions
from nnet.speech.ivectors.files import DiagonalGmm, Projections
from nnet.training.run import checkpoint
from nnet.words.lexicon.language import Language
from nnet.words.lexicon.text_file import read_lexicon
from nnet.words.lexicon.vocabulary import Vocabulary
from nnet.words.matched_corpus import Transcribed
from nnet.words.recognition.scoring import read_grammar

CASE = Path("case")
NOT_A_FILE = ""  # for text from the command line, whose errors have no file to name
WORDS = ["do", "dog", "café", "it's", "its", "a", "either"]


class Target(NamedTuple):
    name: str
    weight: int  # its inputs in every 10,000, which is lower the more an input costs
    read: Callable  # given `path`; it refuses the input with an NnetError
    samples: list[bytes]
    path: Path = CASE  # where the input goes
    blamed: str | None = None  # a pattern for what an error must name, if not `path`
    mutate: Callable = mutated


def contents(*patterns, folder=Path()):
    paths = [path for pattern in patterns for path in sorted(folder.glob(pattern))]
    assert paths, patterns
    return [path.read_bytes() for path in paths]


def in_place(name, weight, read, path, *other_samples, blamed=None):
    """For a file that is read as part of a folder."""
    return Target(name, weight, read, contents(path, *other_samples), Path(path), blamed)


def all_targets():
    return [*_networks(), *_tables(), *_graphs(), *_options(), *_recordings(), *_folders(), *_programs()]


def _networks():
    configs, xconfigs = contents("networks/*.config", folder=DATA), contents("*.xconfig")
    descriptors = sorted({each for config in configs for each in re.findall(rb"input=(\w+\(.*\))", config)})
    components = sorted({each for config in configs for each in re.findall(rb"(?m)^component name=\S+ (.*)", config)})
    short_xconfigs = [b"\n".join(each.split(b"\n")[:9]) for each in xconfigs]
    return [
        Target("model", 250, nnet.read, contents(*MODELS)),
        Target("model-text", 100, nnet.read, contents("*.raw.txt", "*.mdl.txt")),
        Target("component", 700, lambda path: Component.read(path).info(), contents("components/*")),
        Target("component-line", 200, _make_components, components),
        Target("config-lines", 400, read_config, configs),
        Target("config", 50, partial(nnet.Network.from_config, rng=0), configs),
        Target("xconfig", 150, lambda path: xconfig.expand(read_config(path)), short_xconfigs),
        Target("descriptor", 700, _of_text(parse_descriptor), descriptors, blamed=NOT_A_FILE),
        Target("edit-lines", 200, read_edits, contents("edits.txt", "all.edits")),
        Target("edits", 30, lambda path: nnet.read("layers.raw").edit(path), contents("edits.txt", "all.edits")),
        Target("checkpoint", 150, checkpoint.load, contents("released/*/checkpoint.msgpack", folder=DATA)),
    ]


def _of_text(parse):
    return lambda path: parse(decode(path.read_bytes()))


def _make_components(path):
    for line in read_config(path):
        Component.from_config(line, rng=0)


def _tables():
    matrices = contents("short.ark", "formats/compressed?.ark", "formats/doubles.ark", "formats/feats.*")
    labels = contents("formats/ali.*", "formats/labels.ark", "rows.ark", "names.ark")
    specifiers = [b"ark,s,cs:feats.ark", b"scp,p:feats.scp", b"ark,t,scp:a.ark,a.scp", b"ark:gunzip -c a.gz |"]
    return [
        Target("matrix", 300, read_matrix, contents("*.mat", "speech/online/ivector_extractor/*.stats")),
        Target("vector", 200, read_vector, contents("speech/**/mean.vec")),
        Target("ark-matrix", 400, _in_order("ark", "matrix"), matrices),
        Target("ark-vector", 200, _in_order("ark", "vector"), contents("formats/vectors.*")),
        Target("ark-posterior", 100, _in_order("ark", "posterior"), contents("formats/post.*")),
        Target("ark-targets", 300, _in_order("ark", "auto"), labels),
        Target("ark-by-key", 150, _by_key("ark", "auto"), [*labels, *matrices]),
        Target("scp", 250, _in_order("scp", "matrix"), contents("feats.scp")),
        Target("scp-by-key", 100, _by_key("scp", "matrix"), contents("feats.scp")),
        Target("rspecifier", 200, _of_text(parse_rspecifier), specifiers, blamed=NOT_A_FILE),
        Target("wspecifier", 200, _of_text(parse_wspecifier), specifiers, blamed=NOT_A_FILE),
        Target("egs", 300, _in_order("ark", "example"), contents("formats/*.egs*")),
        Target("chain-egs", 300, _in_order("ark", "chain"), contents("formats/chain/*.cegs*")),
    ]


def _in_order(form, kind):
    return lambda path: list(nnet.read_table(f"{form}:{path}", kind))


def _by_key(form, kind):
    def read(path):
        with nnet.RandomAccessTable(f"{form}:{path}", kind) as table:
            return [(table.rows(key), table[key]) for key in table.keys()]  # noqa: SIM118

    return read


def _graphs():
    phones = {phone: str(phone) for phone in range(1, 7)}
    lexicon = partial(read_lexicon, phone_names=phones)
    return [
        Target("fst", 700, _walk_fst, contents("formats/chain/*.fst", "finetuning/lookahead/*.fst")),
        Target("ark-fst", 150, _in_order("ark", "fst"), contents("fsts.*")),
        Target("transition-model", 350, _read_transitions, contents("formats/*.trans*")),
        Target("tree", 200, _ask_tree, contents("finetuning/tree", "tree.txt")),
        Target("symbols", 250, read_symbol_file, contents("finetuning/lookahead/words.txt", "phones.txt")),
        in_place("lexicon", 150, lexicon, "lexicon.txt"),
        in_place("lexiconp", 100, lexicon, "lexiconp.txt"),
        Target("respellings", 150, Vocabulary(WORDS).with_lexicon, contents("respellings.txt")),
        Target("grammar", 100, _read_phrases, contents("grammar.txt")),
    ]


def _walk_fst(path):
    fst = read_fst(path)
    assert len(fst.source) == len(fst.final[fst.nextstate]) == len(fst.weight)


def _read_transitions(path):
    with read_object(path) as reader:
        model = TransitionModel.read(reader)
    assert len(model.ids.pdf) == len(model.log_probs)


def _ask_tree(path):
    tree = read_tree(path)
    tree.pdfs([0, 1], 1, [0, 2], pdf_class=0)


def _read_phrases(path):
    language = SimpleNamespace(graph_path=Path("HCLr.fst"), words=dict.fromkeys(WORDS, 1))
    read_grammar(path, SimpleNamespace(language=language, vocabulary=Vocabulary(WORDS)))


def _options():
    """A conf is only parsed: to obey a mutated one would be to write wherever it says."""
    confs = contents("released/*/toy.conf", "released/e905328/conf/*.conf", folder=DATA)
    schedules = [b"0,0@0.20,0.5@0.50,0", b"lstm*=0,0.2,0 tdnn[12].*=0.1,0.1"]
    return [
        Target("conf-lines", 200, lambda path: read_conf(str(path)), confs),
        Target("conf-flags", 15, lambda path: train_conf._parse([str(path)]), confs),
        Target(
            "config-flag-file",
            250,
            lambda path: read_config_file(str(path), lambda setting: False),
            contents("compute.conf"),
        ),
        Target("dropout-schedule", 300, _of_text(_follow_schedule), schedules, blamed=NOT_A_FILE),
        Target("mfcc-conf", 150, partial(read_options, MfccOptions), contents("speech/online/conf/mfcc.conf")),
        Target("fbank-conf", 150, partial(read_options, FbankOptions), contents("fbank.conf")),
        Target(
            "vtln-map",
            100,
            lambda path: _read_warps(FeatureTableOptions(vtln_map=path, utt2spk="data/utt2spk")),
            contents("warps.txt"),
        ),
    ]


def _follow_schedule(text):
    schedule = DropoutSchedule(text)
    for progress in (0, 0.5, 1):
        assert 0 <= (schedule.proportion("lstm1", progress) or 0) <= 1


def _recordings():
    return [
        Target("audio", 200, read_audio, contents("sound/*")),
        Target("ark-wav", 100, lambda path: _read_sounds(f"ark:{path}"), contents("wavs.ark")),
        Target("wav-scp", 100, lambda path: _read_sounds(f"scp:{path}"), contents("data/wav.scp")),
        Target("segments", 100, partial(_read_sounds, "data/wav.scp"), contents("data/segments")),
        Target("utt2spk", 150, read_utt2spk, contents("data/utt2spk")),
        in_place("text", 50, lambda _: _read_corpus(Path("data")), "data/text"),
        in_place("transcript", 50, lambda _: _read_corpus(Path("transcribed")), "transcribed/a.txt", blamed="transcr"),
        in_place("run-json", 50, lambda _: RunRecords(Path("tuned")).read(), "tuned.run/run.json"),
        Target("manifest", 150, _read_corpus, contents("manifest.?sv")),
    ]


def _read_sounds(source, segments=None):
    for recording in find_recordings(source, segments):
        recording.read()


def _read_corpus(data):
    problems = Problems()
    corpus = read_corpus(data, problems)
    corpus.find_audio(problems)
    problems.raise_if_any()
    for entry in corpus.entries:
        Transcribed.of(entry, Vocabulary(WORDS))


def _folders():
    """Where two files of a folder disagree, or one names another that is missing, an error may name either."""
    online, xvector, vosk = "speech/online", "speech/xvector", "finetuning/model"
    extractor, speaker = f"{online}/ivector_extractor", f"{xvector}/exp/xvector_nnet_1a"
    hear = partial(in_place, read=lambda _: read_folder(online).inputs(SAMPLES), blamed=online)
    embed = partial(in_place, read=lambda _: read_folder(xvector).embed(SAMPLES, vad=False, whiten=True))
    lookahead = "finetuning/lookahead"
    transitions = nnet.read(f"{vosk}/am/final.mdl").transitions

    def find(folder):
        return lambda _: find_layout(Path(folder), FileOptions()).missing(needs_ivectors=True)

    def recover(path):
        language = Language(find_layout(path.parent), transitions)
        return language.phone_names, language.phonetics, language.look_up(WORDS)

    def beside_graph(name, file, samples):
        return Target(name, 3, recover, samples, Path(vosk, "graph", file), vosk)

    return [
        Target("diagonal-gmm", 150, DiagonalGmm, contents(f"{extractor}/final.dubm", "speech/text.dubm")),
        Target("ivector-extractor", 60, Projections, contents(f"{extractor}/final.ie")),
        Target("ivector-extractor-text", 2, Projections, contents("speech/text.ie")),
        in_place("online-conf", 40, find(online), f"{online}/conf/online.conf", blamed=online),
        in_place("extractor-conf", 40, find(online), f"{online}/conf/ivector_extractor.conf"),
        in_place("model-conf", 50, find(vosk), f"{vosk}/conf/model.conf"),
        in_place("number-file", 20, find(xvector), f"{speaker}/max_chunk_size"),
        *(
            hear(f"folder-{path.name}", 3, path=str(path))
            for path in [*sorted(Path(online).glob("*/*")), Path(online, "frame_subsampling_factor")]
        ),
        *(
            embed(f"folder-{path.name}", 2, path=str(path), blamed=xvector)
            for path in sorted(Path(xvector).rglob("*"))
            if path.is_file() and path.name not in ("mfcc.conf", "final.raw")
        ),
        in_place("recover-HCLG", 5, recover, f"{vosk}/graph/HCLG.fst", blamed=vosk),
        in_place("recover-words", 3, recover, f"{vosk}/graph/words.txt", blamed=vosk),
        in_place("recover-HCLr", 5, recover, f"{lookahead}/HCLr.fst", blamed=lookahead),
        in_place("recover-Gr", 5, recover, f"{lookahead}/Gr.fst", "finetuning/ngram/Gr.fst", blamed=lookahead),
        beside_graph("recover-tree", "tree", contents("finetuning/tree", "tree.txt")),
        beside_graph("recover-phones", "phones.txt", contents("phones.txt")),
        beside_graph("recover-silence", "optional_silence.int", [b"1\n"]),
    ]


def _programs():
    den, chain_egs = "formats/chain/den.fst", "formats/chain/e2e-merged.cegs"
    features = "features --type=fbank --config=case --allow-upsample --allow-downsample sound/pcm.wav ark:out"
    train = "train released/toy.conf"
    resumed = Path("released/checkpoint.msgpack")
    as_checkpoint = {"path": resumed, "blamed": "released", "mutate": _changed_state}
    return [
        _program("compute-model", 10, "compute case ark:short.ark ark:out", *MODELS, blamed="case|needs an i-vector"),
        _program("info", 10, "info case", *MODELS, "*.raw.txt"),
        _program("init-xconfig", 3, "init case out", "*.xconfig"),
        _program("compute-ark", 4, "compute layers.raw ark:case ark:out", "short.ark", "feats.ark", "formats/*.ark"),
        _program("compute-flags", 2, "compute --config=case layers.raw ark:short.ark ark:out", "compute.conf"),
        _program("compute-prob", 4, "compute-prob layers.raw ark:case", "layers.egs", "formats/*.egs*"),
        _program("chain-den", 2, f"chain-compute-prob chain.raw case ark:{chain_egs}", den),
        _program("chain-prob", 3, f"chain-compute-prob chain.raw {den} ark:case", "formats/chain/*.cegs*"),
        _program("average", 2, "average case layers.raw out", "layers.raw"),
        _program("features", 4, features, "fbank.conf"),
        _program("train", 1, f"{train} --targets=ark:case --num-epochs=1 --restart --out=new", "released/labels.ark"),
        _program("resume", 1, f"{train} --out=released", str(resumed), **as_checkpoint),
    ]


def _program(name, weight, command, *samples, **others):
    def read(_):
        log = io.StringIO()
        with contextlib.redirect_stderr(log), contextlib.redirect_stdout(io.StringIO()):
            status = run(command.split())
        if "out of memory" in log.getvalue():
            raise MemoryError(log.getvalue())
        if status:
            raise nnet.NnetError(log.getvalue())

    return Target(f"nnet-{name}", weight, read, contents(*samples), **others)


def _changed_state(data, rng):
    """A checkpoint with a wrong value, whose checksum is right."""
    CASE.write_bytes(data)
    state = checkpoint.load(CASE)
    del state["ranks"]
    key = rng.choice([*state, "stepper", "stepper", "stepper"])
    state[key] = with_a_changed_value(state[key], rng)
    stepper = state.pop("stepper")
    checkpoint.save(CASE, state, 1, [checkpoint.pack(stepper)])
    return CASE.read_bytes()
