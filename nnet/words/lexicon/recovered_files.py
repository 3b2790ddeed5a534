"""Writing what a decoding graph holds as the files that Kaldi's recipes take."""

from __future__ import annotations

import logging
import os
from pathlib import Path

from nnet.corpora.problems import Problems
from nnet.formats.fst import write_fst
from nnet.formats.io.files import open_output, reporting
from nnet.formats.io.jobs import job
from nnet.formats.io.stream import encode
from nnet.formats.tree import write_tree
from nnet.words.lexicon.text_file import write_lexicon, write_symbol_file
from nnet.words.matched_corpus import read_chain_model

log = logging.getLogger("nnet")


FILES = ("lexicon.txt", "phones.txt", "optional_silence.int", "tree", "den.fst")


@job()
def recover(model_dir: str | Path, out_dir: str | Path) -> None:
    """Write the lexicon and tree that a chain model's decoding graph holds, and a den.fst, for Kaldi's recipes.

    `out_dir` gets lexicon.txt, phones.txt, optional_silence.int, tree and den.fst. It must have none of them already.
    """
    problems, out = Problems(), Path(out_dir)
    if out.resolve().is_relative_to(Path(model_dir).resolve()):
        problems.add(f"{out}: this is in the model's folder, which is never changed; choose another")
    if present := [name for name in FILES if os.path.lexists(out / name)]:
        problems.add(f"{out}: it already has {', '.join(present)}, which would be lost; choose another folder")
    _, language = read_chain_model(Path(model_dir), problems)
    with reporting(str(out), "write"):
        out.mkdir(parents=True, exist_ok=True)

    lexicon, phonetics = language.look_up(language.words), language.phonetics
    write_lexicon(out / "lexicon.txt", lexicon, language.phone_names)
    write_symbol_file(out / "phones.txt", {0: "<eps>", **language.phone_names})
    _write_text(out / "optional_silence.int", f"{phonetics.silence}\n")
    write_tree(out / "tree", phonetics.units.as_tree(phonetics.contexts))
    write_fst(out / "den.fst", phonetics.denominator(language.lexicon_bigram()))
    log.info("wrote %d pronunciations of %d words in %s", sum(map(len, lexicon.values())), len(lexicon), out)


def _write_text(path: Path, text: str) -> None:
    with open_output(path) as file:
        file.write(encode(text))
