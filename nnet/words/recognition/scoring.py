"""`nnet.score`, which is what nnet-score does: transcribing, and comparing the result with the transcripts."""

from __future__ import annotations

import logging
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Unpack

from nnet.corpora.problems import Problems
from nnet.errors import import_extra
from nnet.formats.io.files import check_writable, open_output
from nnet.formats.io.jobs import job
from nnet.formats.io.stream import encode
from nnet.speech.folders.folder import read_folder
from nnet.words.lexicon.vocabulary import is_tag
from nnet.words.matched_corpus import MatchedCorpus, Transcribed, open_corpus
from nnet.words.options import ScoreOptions
from nnet.words.recognition.decoder import Decoder, Grammar
from nnet.words.recognition.grammar import grammar_of
from nnet.words.recognition.word_errors import Score, WordErrors

if TYPE_CHECKING:
    from nnet.keywords import ScoreKeywords


@job()
def score(model_dir: str | Path, data: str | Path, **options: Unpack[ScoreKeywords]) -> Score:
    """Decode transcribed audio with Vosk. The result has `rate`, `characters.rate` and `hypotheses`.

    Args:
        model_dir: a model folder, with its decoding graph.
        data: recordings with transcripts, in any layout that nnet-finetune reads.
        **options: nnet-score's flags, with underscores.
    """
    settings, problems = ScoreOptions.from_keywords(options), Problems()
    with problems.noted():
        import_extra("vosk", "vosk")
    with open_corpus(Path(model_dir), Path(data), problems, settings, any_model=True) as corpus:
        decoder = Decoder(corpus.folder, read_grammar(settings.grammar, corpus), settings.num_threads)
        if settings.hypotheses:
            check_writable(settings.hypotheses)
        corpus.warn_of_unknown_words()
        corpus.warn_of_untranscribed()
        result = _score(decoder, corpus, corpus.utterances)
    if settings.hypotheses:
        with open_output(settings.hypotheses) as file:
            file.writelines(encode(f"{key} {words}\n") for key, words in result.hypotheses.items())
    if result.is_silent:
        logging.getLogger("nnet").warning("the model hears almost nothing but silence in this audio")
    return result


def read_grammar(path: Path | None, corpus: MatchedCorpus) -> Grammar | None:
    return grammar_of(path, corpus.language, corpus.vocabulary) if path else None


def score_corpus(
    model_dir: Path, corpus: MatchedCorpus, utterances: Sequence[Transcribed], grammar: Grammar | None = None
) -> Score:
    """The score of another model than the corpus's, which has the same words, on some of its utterances."""
    return _score(Decoder(read_folder(model_dir), grammar), corpus, utterances)


def _score(decoder: Decoder, corpus: MatchedCorpus, utterances: Sequence[Transcribed]) -> Score:
    words, characters, hypotheses = WordErrors(), WordErrors(), {}
    texts = decoder.decode_all([each.recording for each in utterances], sum(each.seconds for each in utterances))
    for text, utterance in zip(texts, utterances):
        reference = _spoken(part for word in utterance.words for part in word.spelling or [word.text])
        hypothesis = _spoken(word.text for word in text.words)
        words += WordErrors.between(*map(corpus.vocabulary.segmented, (reference, hypothesis)))
        characters += WordErrors.between(_letters(reference), _letters(hypothesis))
        hypotheses[utterance.key] = text.text
    return Score(**asdict(words), characters=characters, hypotheses=hypotheses)


def _spoken(words: Iterable[str]) -> list[str]:
    return [word for word in words if not is_tag(word)]


def _letters(words: list[str]) -> str:
    """The letters, digits and combining marks, in lower case."""
    text = unicodedata.normalize("NFC", "".join(words).lower())
    return "".join(character for character in text if unicodedata.category(character)[0] in "LNM")
