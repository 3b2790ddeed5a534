"""Decoding graphs of the toy language, as Kaldi's scripts would build them."""

import os
import subprocess
from collections import Counter
from pathlib import Path

import numpy as np
from support.toy_language import LEXICON, NUM_PHONES, SILENCE

from nnet.formats.tree import Tree, write_tree

ONE_STATE = (
    "<State> 0 <ForwardPdfClass> 0 <SelfLoopPdfClass> 1 <Transition> 0 0.5 <Transition> 1 0.5 </State> "
    "<State> 1 </State>"
)
TWO_STATES = (
    "<State> 0 <PdfClass> 0 <Transition> 1 0.5 <Transition> 2 0.5 </State> "
    "<State> 1 <PdfClass> 1 <Transition> 1 0.5 <Transition> 2 0.5 </State> <State> 2 </State>"
)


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
    return [*arcs, *((1, 2 if word == 1 else 1, word, word, 2.0 + word / 7) for word in range(1, count + 1)), (1,)]


def write_triphone_tree(path):
    """Each phone's pdfs depend on both neighbours, and on other questions for its first frame than for the rest."""
    neighbours, pdfs, count = np.arange(NUM_PHONES + 1), {}, 0
    for phone in range(1, NUM_PHONES + 1):
        first = (neighbours[:, None] + phone) % 2 * 3 + (neighbours + phone) % 3
        later = (neighbours[:, None] > 3) * 2 + neighbours % 2
        pdfs[phone], count = {0: count + first, 1: count + 6 + later}, count + 10
    write_tree(path, Tree.of_tables(pdfs))


def with_phone_loop(arcs, label):
    """As --unk-fst makes it: a word that is any phones, between two disambiguation symbols."""
    enter, loop, leave = 1000, 1001, NUM_PHONES + 12
    phones = [(state, loop, phone, 0, 2.0) for state in (enter, loop) for phone in range(2, NUM_PHONES + 1)]
    return [*arcs[:-1], (1, enter, leave - 1, label), *phones, (loop, 1, leave, 0), (loop, 2, leave, 0), arcs[-1]]


def build_graphs(folder, lexicon=LEXICON, grammar=None, triphones=False, hmm=ONE_STATE):
    """tree, 0.mdl, L.fst, words.txt and HCLG.fst; HCLr.fst and Gr.fst in lookahead/; and their HCLG.fst in composed/.

    A word without pronunciations is a loop of phones. Triphones get no HCLr.fst, as its determinisation need not end.
    """
    phones = " ".join(map(str, range(1, NUM_PHONES + 1)))
    topology = f"<Topology> <TopologyEntry> <ForPhones> {phones} </ForPhones> {hmm} </TopologyEntry> </Topology>\n"
    (folder / "topo").write_text(topology)
    if triphones:
        write_triphone_tree(folder / "tree")
    arcs = lexicon_arcs(lexicon, True)
    for label, word in enumerate(lexicon, 1):
        arcs = arcs if lexicon[word] else with_phone_loop(arcs, label)
    write_rows(folder / "words.txt", ((word, label) for label, word in enumerate(["<eps>", *lexicon, "#0"])))
    write_rows(folder / "L.txt", lexicon_arcs(lexicon, False))
    write_rows(folder / "L_disambig.txt", arcs)
    write_rows(folder / "G.txt", grammar or backoff_grammar(len(lexicon)))
    write_rows(folder / "disambig.int", ([NUM_PHONES + 1 + number] for number in range(12)))
    width = 3 if triphones else 2
    context = f"fstcomposecontext --context-size={width} --central-position=1 --read-disambig-syms=disambig.int ilabels"
    script = f"""
        {"gmm-init-model-flat tree topo 0.mdl" if triphones else "gmm-init-biphone topo 10 0.mdl tree"}
        for name in L L_disambig; do fstcompile $name.txt | fstarcsort --sort_type=olabel > $name.fst; done
        fstcompile G.txt | fstarcsort > G.fst

        fsttablecompose L_disambig.fst G.fst | fstdeterminizestar --use-log=true | fstminimizeencoded |
            {context} | fstarcsort > CLG.fst
        make-h-transducer --disambig-syms-out=tids ilabels tree 0.mdl > H.fst
        fsttablecompose H.fst CLG.fst |
            fstdeterminizestar --use-log=true | fstrmsymbols tids | fstrmepslocal | fstminimizeencoded |
            add-self-loops --self-loop-scale=1 --reorder=true 0.mdl | fstconvert --fst_type=const > HCLG.fst
    """
    lookahead = f"""
        mkdir lookahead composed
        fstdeterminizestar L_disambig.fst | {context} | fstarcsort > CL.fst
        make-h-transducer --disambig-syms-out=lookahead/disambig_tid.int ilabels tree 0.mdl > H.fst
        fstarcsort --sort_type=olabel H.fst | fstcompose - CL.fst | fstdeterminizestar |
            add-self-loops --disambig-syms=lookahead/disambig_tid.int --self-loop-scale=1 --reorder=true 0.mdl |
            fstarcsort --sort_type=olabel |
            fstconvert --fst_type=olabel_lookahead --save_relabel_opairs=relabel > lookahead/HCLr.fst
        fstrelabel --relabel_ipairs=relabel G.fst | fstarcsort | fstconvert --fst_type=const > lookahead/Gr.fst
        fstcompose lookahead/HCLr.fst lookahead/Gr.fst | fstrmsymbols lookahead/disambig_tid.int |
            fstconvert --fst_type=const > composed/HCLG.fst
        cp words.txt lookahead
        cp words.txt composed
    """
    shell(script if triphones else script + lookahead, folder)
