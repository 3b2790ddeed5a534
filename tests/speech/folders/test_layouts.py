"""The same model, in the folders of the projects that ship Kaldi's models."""

import shutil
from pathlib import Path

import pytest
from support.speech_cases import assert_tables_agree, extractor_conf, relative_error, write_files

import nnet
from nnet.speech import read_folder

pytestmark = pytest.mark.usefixtures("work")

MODELS = ("final.mat", "final.dubm", "final.ie", "global_cmvn.stats")
GMM_CONF = "--use-energy=false\n"
NO_CMVN = "--norm-means=false --norm-vars=false\n"


def make(network, conf, extractor, copied, written):
    """A folder `m` with the network, its feature conf and its extractor's models in these places."""
    copied = {network: "final.mdl", conf: "conf/mfcc.conf", **copied}
    copied |= {f"{extractor}/{name}": f"ivector_extractor/{name}" for name in MODELS}
    write_files(Path("m"), {**dict.fromkeys(copied, ""), **written})
    for target, source in copied.items():
        shutil.copy(f"online/{source}", f"m/{target}")


def active_grammar(confs="conf", extractor="ivector_extractor"):
    copied = {f"{confs}/{name}": f"conf/{name}" for name in ("splice.conf", "online_cmvn.conf")}
    written = {f"{confs}/mfcc.conf": GMM_CONF, f"{confs}/ivector_extractor.conf": extractor_conf("C:/kaldi_model")}
    written |= dict.fromkeys(["HCLG.fst", "words.txt", "tree"], "")
    make("final.mdl", f"{confs}/mfcc_hires.conf", extractor, copied, written)
    return "HCLG.fst"


def zamia(graph="model/graph"):
    copied = {"conf/online_cmvn.conf": "conf/online_cmvn.conf"}
    written = {"conf/mfcc.conf": GMM_CONF, "model/cmvn_opts": NO_CMVN}
    written["extractor/splice_opts"] = "--left-context=2 --right-context=1\n"
    written |= dict.fromkeys([f"{graph}/HCLG.fst", f"{graph}/words.txt", "model/tree"], "")
    make("model/final.mdl", "conf/mfcc_hires.conf", "extractor", copied, written)
    return f"{graph}/HCLG.fst"


def trained_rhasspy():
    zamia("base_graph")
    shutil.copytree("online", "m/online")
    write_files(Path("m"), dict.fromkeys(["graph/HCLG.fst", "graph/words.txt"], ""))
    return "graph/HCLG.fst"


def prepared_for_online_decoding():
    shutil.copytree("online", "m")
    write_files(Path("m"), dict.fromkeys(["graph_tgsmall/HCLG.fst", "graph_tgsmall/words.txt", "tree"], ""))
    return "graph_tgsmall/HCLG.fst"


LAYOUTS = {
    "kaldi-active-grammar": active_grammar,
    "converted for kaldi-active-grammar": lambda: active_grammar(".", "."),
    "Zamia": zamia,
    "Rhasspy": lambda: zamia("base_graph"),
    "Rhasspy, trained": trained_rhasspy,
    "prepare_online_decoding.sh": prepared_for_online_decoding,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_layout_runs_and_its_decoders_files_are_enough(name, cli):
    graph = Path("m", LAYOUTS[name]())
    layout = read_folder("m").layout
    assert (layout.graph(), layout.find("words.txt")) == (graph, graph.with_name("words.txt")) and layout.find("tree")
    for path in layout.decoder_files():
        copy = Path("copy", path.relative_to("m"))
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    for folder in "m", "copy":
        cli("compute", "--dither=0", "--frame-subsampling-factor=3", folder, "audio", "ark:out")
        assert_tables_agree("out", "out-alone.ark", 1e-3)
    assert read_folder("copy").layout.graph() == Path("copy", graph.relative_to("m"))


def test_zamias_own_extractor_settings_are_used():
    zamia()
    write_files(Path("m"), {"ivectors_test_hires/conf/ivector_extractor.conf": extractor_conf("/x") + "--max-count=0"})
    assert read_folder("m").front_end.extractor.options.max_count == 0
    with pytest.raises(nnet.FormatError, match=r"did you mean m\?"):
        read_folder("m/model")


@pytest.mark.parametrize("name", ["vosk", "old-vosk", "online"])
def test_a_decoders_folder_resamples_as_the_decoder_does(name):
    ((_, want),) = nnet.read_table("ark:decoder-from-44100.ark")
    assert relative_error(read_folder(name, dither=0).inputs("44100.wav").feats, want) < 1e-4
    offline = nnet.speech.Features(read_folder(name, dither=0).front_end.features.options)
    assert relative_error(offline.compute("44100.wav"), want) > 1e-3


def test_an_online_folder_with_plp_features():
    files = {"conf/online.conf": "--feature-type=plp\n--plp-config=/x/conf/plp.conf\n", "conf/plp.conf": "--dither=0\n"}
    write_files(Path("m"), files)
    nnet.Network.from_config("input name=input dim=13\noutput-layer name=output dim=3").write("m/final.mdl")
    ((_, want),) = nnet.read_table("ark:feats-plp.ark")
    assert relative_error(read_folder("m").inputs("16000.wav").feats, want) < 1e-4
    assert not read_folder("m").inputs(bytes(1000)).feats[:, 1:].any()  # digital silence
