"""A toy language in which each phone is a tone, and its graphs as Kaldi's scripts would build them."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np

DATA = Path(__file__).parents[1] / "data" / "finetuning"
RATE, SILENCE, NUM_PHONES = 8000, 1, 6
PITCH = {2: 400, 3: 800, 4: 1300, 5: 1900, 6: 2700}

# With a word that begins another, two that sound alike, one of a single phone, and one with two pronunciations.
LEXICON = {
    "do": [(2, 3)],
    "dog": [(2, 3, 4)],
    "café": [(4, 6, 2)],
    "it's": [(5, 3, 6)],
    "its": [(5, 3, 6)],
    "a": [(6,)],
    "either": [(3, 5, 2), (4, 5, 2)],
}
SPOKEN = ["dog", "café", "it's", "either"]  # those that a listener can always tell apart


def shell(script, folder):
    programs = Path(os.environ["KALDI_BIN"].split(":")[0])
    paths = {"PATH": f"{programs}:{os.environ['PATH']}", "LD_LIBRARY_PATH": str(programs.parent / "lib" / "fst")}
    command = ["bash", "-eo", "pipefail", "-c", script]
    done = subprocess.run(command, cwd=folder, env=os.environ | paths, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout


def write_rows(path, rows):
    path.write_text("".join(" ".join(map(str, row)) + "\n" for row in rows), encoding="utf-8")


def lexicon_arcs(lexicon, disambiguate):
    """State 1 is between words, and state 2 is before a silence."""
    entries = [(label, each) for label, word in enumerate(lexicon, 1) for each in lexicon[word]]
    arcs, free, used = [(0, 1, 0, 0, 0.69), (0, 2, 0, 0, 0.69), (2, 1, SILENCE, 0)], 3, Counter()
    for label, phones in entries:
        if disambiguate and sum(other[: len(phones)] == phones for _, other in entries) > 1:
            used[phones] += 1
            phones = (*phones, NUM_PHONES + 1 + used[phones])
        states = [1, *range(free, free + len(phones) - 1)]
        labels = [label] + [0] * len(phones)
        arcs += [(states[k], states[k + 1], phones[k], labels[k]) for k in range(len(phones) - 1)]
        arcs += [(states[-1], end, phones[-1], labels[len(phones) - 1], 0.69) for end in (1, 2)]
        free += len(phones) - 1
    backoff = [(1, 1, NUM_PHONES + 1, len(lexicon) + 1)] if disambiguate else []
    return [*arcs, *backoff, (1,)]


def backoff_grammar(count):
    """State 1 is the unigram. The start, and the first word, have histories of their own."""
    arcs = [(0, 1, count + 1, 0, 0.1), (0, 2, 1, 1, 2.0), (2, 1, count + 1, 0, 0.1), (2, 1, count, count, 2.0)]
    return [*arcs, *((1, 2 if word == 1 else 1, word, word, 2.0) for word in range(1, count + 1)), (1,)]


def build_graphs(folder, lexicon=LEXICON, grammar=None):
    """tree, 0.mdl, L.fst, words.txt and HCLG.fst; and in lookahead/, HCLr.fst, Gr.fst and words.txt."""
    phones = " ".join(map(str, range(1, NUM_PHONES + 1)))
    (folder / "topo").write_text(
        f"<Topology> <TopologyEntry> <ForPhones> {phones} </ForPhones> <State> 0 <ForwardPdfClass> 0 "
        "<SelfLoopPdfClass> 1 <Transition> 0 0.5 <Transition> 1 0.5 </State> <State> 1 </State> "
        "</TopologyEntry> </Topology>\n"
    )
    write_rows(folder / "words.txt", ((word, label) for label, word in enumerate(["<eps>", *lexicon, "#0"])))
    write_rows(folder / "L.txt", lexicon_arcs(lexicon, False))
    write_rows(folder / "L_disambig.txt", lexicon_arcs(lexicon, True))
    write_rows(folder / "G.txt", grammar or backoff_grammar(len(lexicon)))
    write_rows(folder / "disambig.int", ([NUM_PHONES + 1 + number] for number in range(12)))
    context = "fstcomposecontext --context-size=2 --central-position=1 --read-disambig-syms=disambig.int ilabels"
    script = f"""
        gmm-init-biphone topo 10 0.mdl tree
        for name in L L_disambig; do fstcompile $name.txt | fstarcsort --sort_type=olabel > $name.fst; done
        fstcompile G.txt | fstarcsort > G.fst

        fsttablecompose L_disambig.fst G.fst | fstdeterminizestar --use-log=true | fstminimizeencoded |
            {context} | fstarcsort > CLG.fst
        make-h-transducer --disambig-syms-out=tids ilabels tree 0.mdl > H.fst
        fsttablecompose H.fst CLG.fst |
            fstdeterminizestar --use-log=true | fstrmsymbols tids | fstrmepslocal | fstminimizeencoded |
            add-self-loops --self-loop-scale=1 --reorder=true 0.mdl | fstconvert --fst_type=const > HCLG.fst

        mkdir lookahead
        fstdeterminizestar L_disambig.fst | {context} | fstarcsort > CL.fst
        make-h-transducer --disambig-syms-out=lookahead/disambig_tid.int ilabels tree 0.mdl > H.fst
        fstarcsort --sort_type=olabel H.fst | fstcompose - CL.fst | fstdeterminizestar |
            add-self-loops --disambig-syms=lookahead/disambig_tid.int --self-loop-scale=1 --reorder=true 0.mdl |
            fstarcsort --sort_type=olabel |
            fstconvert --fst_type=olabel_lookahead --save_relabel_opairs=relabel > lookahead/HCLr.fst
        fstrelabel --relabel_ipairs=relabel G.fst | fstarcsort | fstconvert --fst_type=const > lookahead/Gr.fst
        cp words.txt lookahead
    """
    shell(script, folder)


def speak(words, rng, pitch=1.0):
    """The samples, and the start and end of each word in seconds. `pitch` makes another voice."""
    pieces, times = [np.zeros(rng.integers(400, 1200))], []
    for word in words:
        start = sum(map(len, pieces))
        for phone in LEXICON[word][rng.integers(len(LEXICON[word]))]:
            seconds = np.arange(rng.integers(640, 1100)) / RATE
            pieces.append(3000 * np.sin(2 * np.pi * pitch * PITCH[phone] * seconds))
        times.append((start / RATE, sum(map(len, pieces)) / RATE))
        pieces.append(np.zeros(rng.choice([0, 1200])))
    samples = np.concatenate([*pieces, np.zeros(400)])
    return (samples + rng.normal(0, 100, len(samples))).astype(np.int16), times


def write_corpus(folder, count, seed, pitch=1.0, words=(2, 4)):
    """Audio with a .txt beside each file. Returns the words and their times, by key."""
    import soundfile

    rng, said = np.random.default_rng(seed), {}
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        key, text = f"s{seed}u{number:03}", rng.choice(SPOKEN, rng.integers(*words)).tolist()
        samples, times = speak(text, rng, pitch)
        soundfile.write(folder / f"{key}.wav", samples, RATE)
        (folder / f"{key}.txt").write_text(" ".join(text), encoding="utf-8")
        said[key] = text, times
    return said
