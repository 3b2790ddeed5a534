"""A toy language in which each phone is a tone."""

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
