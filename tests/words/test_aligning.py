"""nnet-align and nnet.align on the toy language, with texts that are right, incomplete and wrong."""

import json

import numpy as np
import pytest
import soundfile
from support.kaldi_graphs import build_graphs, shell, write_rows
from support.toy_language import DATA, LEXICON, RATE, SPOKEN, speak, write_corpus

from nnet.errors import ConfigError
from nnet.words.alignment.align import align

MODEL = DATA / "model"


@pytest.fixture(scope="module")
def talk(tmp_path_factory):
    """Over three minutes, which is many windows of the search. Its folder, words and times."""
    folder = tmp_path_factory.mktemp("talk")
    ((words, times),) = write_corpus(folder, 1, seed=4, words=(500, 501)).values()
    return folder, words, times


def aligned(talk, places):
    """The text has the spoken word at each place that is a number, and the string itself at the others."""
    folder, words, _ = talk
    text = " ".join(place if isinstance(place, str) else words[place] for place in places)
    (folder / "s4u000.txt").write_text(text, "utf-8")
    return align(MODEL, folder)[0]


def is_at(word, span):
    return word.start is not None and span[0] < (word.start + word.end) / 2 < span[1]


def other_words(count):
    return np.random.default_rng(0).choice(SPOKEN, count).tolist()


TEXTS = {
    "exact": [*range(500)],
    "late start": [*range(120, 500)],
    "early end": [*range(300)],
    "a hole": [*range(100), *range(230, 500)],
    "unspoken words": [*range(200), *other_words(30), *range(200, 500)],
    "an unspoken chapter": [*range(200), *other_words(1500), *range(200, 500)],
    "an unspoken preface and epilogue": [*other_words(400), *range(500), *other_words(400)],
    "another sentence": [*range(200), *["do", "a"] * 10, *range(220, 500)],
}


@pytest.mark.parametrize("name", TEXTS)
def test_a_talk_is_aligned_whatever_its_text_lacks_or_adds(talk, name):
    (_, words, times), places = talk, TEXTS[name]
    alignment = aligned(talk, places)
    spoken = [(word, place) for word, place in zip(alignment.words, places) if isinstance(place, int)]
    # With four words in the language, one or two at the edge of a gap may fit on either side of it.
    assert sum(not is_at(word, times[place]) for word, place in spoken) <= 3
    assert len(alignment.unspoken) == pytest.approx(
        len(places) - len(spoken), abs=3 + 17 * (name == "another sentence")
    )
    missing = sum(end - start for place, (start, end) in enumerate(times) if place not in places)
    assert sum(span.end - span.start for span in alignment.unwritten) >= missing - 3
    assert alignment.fits and bool(alignment.unwritten) == bool(missing)

    for stretch in alignment.stretches:
        inside = [word for word, span in zip(words, times) if stretch.start < np.mean(span) < stretch.end]
        assert [word.text for word in alignment.words[stretch.first : stretch.stop]] == inside
    assert sum(stretch.stop - stretch.first for stretch in alignment.stretches) >= len(spoken) - 6  # 2 at a gap


def test_a_passage_that_is_played_early_does_not_lose_what_comes_before_it(talk, tmp_path):
    folder, words, times = talk
    samples = soundfile.read(folder / "s4u000.wav")[0]
    teaser = samples[int(times[400][0] * RATE) : int(times[490][0] * RATE)]
    soundfile.write(tmp_path / "talk.wav", np.append(teaser, samples), RATE)
    (tmp_path / "talk.txt").write_text(" ".join(words), "utf-8")
    (alignment,) = align(MODEL, tmp_path)
    later = np.array(times) + len(teaser) / RATE
    assert np.mean([is_at(word, span) for word, span in zip(alignment.words, later)]) >= 0.99


def test_single_words_between_long_pauses_are_found(tmp_path):
    rng, words = np.random.default_rng(0), other_words(5)
    pauses = (rng.normal(0, 100, seconds * RATE) for seconds in (14, 14, 45, 14, 1))
    spoken = [np.append(speak([word], rng)[0], pause) for word, pause in zip(words, pauses)]
    soundfile.write(tmp_path / "list.wav", np.concatenate(spoken).astype(np.int16), RATE)
    (tmp_path / "list.txt").write_text(" ".join(words), "utf-8")
    (alignment,) = align(MODEL, tmp_path)
    starts = np.cumsum([0, *map(len, spoken[:-1])]) / RATE
    assert [word.start for word in alignment.words] == pytest.approx(starts, abs=0.5)


def test_unknown_words_get_the_time_between_their_neighbours_and_are_in_no_stretch(talk):
    unknown = {0, 50, 51, 52, 200, 499}
    alignment = aligned(talk, ["zebra" if place in unknown else place for place in range(500)])
    assert sum(not is_at(word, span) for word, span in zip(alignment.words, talk[2])) <= 1
    assert not unknown & {place for each in alignment.stretches for place in range(each.first, each.stop)}
    assert not alignment.unspoken


def test_align_gives_times_and_confidences_and_names_what_does_not_fit(cli, tmp_path):
    said = write_corpus(data := tmp_path / "data", 10, seed=6)
    (data / "s6u009.txt").write_text("a do a")
    soundfile.write(data / "tiny.wav", np.zeros(10), RATE)
    (data / "tiny.txt").write_text("dog")
    printed = cli("align", f"--scores={tmp_path}/scores", f"--phones={tmp_path}/phones", MODEL, data)
    lines = [line.split() for line in printed.out.splitlines() if not line.startswith("s6u009")]
    spoken = [(key, word, span) for key in list(said)[:-1] for word, span in zip(*said[key])]
    assert [(line[0], line[4]) for line in lines] == [each[:2] for each in spoken]
    for (_, _, start, duration, _, confidence), (_, _, span) in zip(lines, spoken):
        assert span[0] < float(start) + float(duration) / 2 < span[1] and float(confidence) > 0.8
    assert "2 transcripts fit their audio badly: tiny, s6u009" in printed.err
    assert "words were not found in the audio" in printed.err and "not in the transcripts: s6u009" in printed.err
    assert len((tmp_path / "scores").read_text().splitlines()) == 11
    assert (tmp_path / "phones").read_text().startswith("s6u000 1 0.00")


def test_a_short_utterance_may_lack_words_and_have_tags(cli, tmp_path):
    ((words, times),) = write_corpus(data := tmp_path / "data", 1, seed=9, words=(12, 13)).values()
    text = f"[laughter] {' '.join(words[4:]).upper()}!"
    (data / "s9u000.txt").write_text(text, "utf-8")
    cli("align", MODEL, data, tmp_path / "out.json")
    (found,) = json.loads((tmp_path / "out.json").read_text("utf-8"))
    assert found["text"] == text and [word["word"] for word in found["words"]] == text.split()[1:]
    assert found["words"][0]["start"] == pytest.approx(times[4][0], abs=0.2)
    assert found["unwritten"][-1]["end"] == pytest.approx(times[3][1], abs=0.2) and not found["fits"]


def test_transcripts_of_other_recordings_are_an_error_but_a_hard_channel_is_not(tmp_path):
    write_corpus(tmp_path / "hard", 30, seed=2, pitch=1.25, words=(3, 6))
    assert len(align(MODEL, tmp_path / "hard")) == 30
    said = write_corpus(tmp_path / "mixed", 30, seed=2, words=(3, 6))
    for key, other in zip(said, np.roll(list(said), 1)):
        (tmp_path / f"mixed/{key}.txt").write_text(" ".join(said[other][0]), "utf-8")
    with pytest.raises(ConfigError, match="most transcripts do not fit their audio"):
        align(MODEL, tmp_path / "mixed")


def test_aligning_nothing_is_an_error_that_leaves_the_output_alone(cli, tmp_path):
    soundfile.write(tmp_path / "tiny.wav", np.zeros(10), RATE)
    (tmp_path / "tiny.txt").write_text("dog")
    (out := tmp_path / "out.ctm").write_text("earlier")
    assert "no word could be aligned" in cli("align", MODEL, tmp_path, out, status=1).err
    write_corpus(tmp_path, 1, seed=1)
    (tmp_path / "s1u000.txt").write_text("zebra quagga")
    assert "no word could be aligned" in cli("align", MODEL, tmp_path, out, status=1).err
    assert out.read_text() == "earlier"


def test_no_output_replaces_an_input_or_another_output(cli, tmp_path):
    write_corpus(tmp_path, 1, seed=1)
    before = (text := tmp_path / "s1u000.txt").read_bytes()
    for args in ([text], [f"--phones={text}"], [f"--scores={tmp_path}/s1u000.wav"]):
        assert "also an input" in cli("align", MODEL, tmp_path, *args, status=1).err
    assert "two outputs" in cli("align", f"--phones={tmp_path}/x", MODEL, tmp_path, tmp_path / "x", status=1).err
    assert text.read_bytes() == before


def test_align_agrees_with_kaldi(kaldi, tmp_path):
    said = write_corpus(tmp_path / "data", 15, seed=7)
    build_graphs(tmp_path)
    write_rows(tmp_path / "wav.scp", ((key, f"data/{key}.wav") for key in said))
    write_rows(tmp_path / "text", ([key, *(list(LEXICON).index(word) + 1 for word in said[key][0])] for key in said))
    script = f"""
        compute-mfcc-feats --config={MODEL}/conf/mfcc.conf scp:wav.scp ark:feats
        compile-train-graphs tree 0.mdl L.fst ark:text ark:- |
            nnet3-align-compiled --use-gpu=no --frame-subsampling-factor=3 --acoustic-scale=1 --transition-scale=1 \\
                --self-loop-scale=1 --beam=200 {MODEL}/am/final.mdl ark:- ark:feats ark:- |
            ali-to-phones --ctm-output --frame-shift=0.03 0.mdl ark:- -
    """
    theirs = [line.split() for line in shell(script, tmp_path).splitlines()]
    ours = [(each.key, phone) for each in align(MODEL, tmp_path / "data") for phone in each.phones]
    assert [(key, phone.label) for key, phone in ours] == [(line[0], line[4]) for line in theirs]
    assert [phone.start for _, phone in ours] == pytest.approx([float(line[2]) for line in theirs], abs=0.001)
