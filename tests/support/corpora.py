"""For tests of reading corpora."""

from nnet.corpora.corpus import read_corpus
from nnet.corpora.problems import Problems


def read(data, **options):
    """The corpus with its audio checked, or the error that a program would give."""
    problems = Problems()
    corpus = read_corpus(data, problems, **options)
    corpus.find_audio(problems)
    problems.raise_if_any()
    corpus.check_audio(problems, data if data.is_dir() else data.parent)
    problems.raise_if_any()
    return corpus


def segments(corpus):
    """Each utterance's file name, start, end and text."""
    return [
        (each.recording.source.name, each.recording.start, each.recording.start + each.seconds, each.text)
        for each in corpus.entries
    ]
