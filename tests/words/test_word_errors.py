from hypothesis import given
from hypothesis import strategies as st

from nnet.words.lexicon.vocabulary import Vocabulary
from nnet.words.recognition.word_errors import WordErrors


def test_errors_are_split_by_kind():
    errors = WordErrors.between(["a", "b", "c", "d", "e", "f"], ["x", "b", "d", "e", "f", "g", "h"])
    assert errors == WordErrors(words=6, substitutions=1, deletions=1, insertions=2)
    assert not errors.is_silent
    assert WordErrors.between(list("abcde"), ["a"]).is_silent


def edit_distance(a, b):
    if not a or not b:
        return len(a) + len(b)
    return min(edit_distance(a[1:], b) + 1, edit_distance(a, b[1:]) + 1, edit_distance(a[1:], b[1:]) + (a[0] != b[0]))


@given(st.text("abc", max_size=6), st.text("abc", max_size=6))
def test_errors_add_up_to_the_edit_distance(reference, hypothesis):
    errors = WordErrors.between(list(reference), list(hypothesis))
    assert errors.errors == edit_distance(reference, hypothesis)
    assert len(reference) - errors.deletions + errors.insertions == len(hypothesis)
    assert min(errors.substitutions, errors.deletions, errors.insertions) >= 0


def test_both_sides_are_segmented_alike_but_spaces_between_letters_count():
    segmented = Vocabulary(["마을", "마", "을", "에서", "마을에서", "l'", "usine", "in", "to", "into"]).segmented
    assert segmented(["마", "을", "에서"]) == segmented(["마을", "에서"]) == ["마을에서"]
    assert segmented(["l'", "usine"]) == segmented(["l'usine"])
    assert segmented(["in", "to"]) != segmented(["into"])
