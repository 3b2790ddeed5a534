"""Running a model on every utterance of a table, into another table. `audio_tables` has the same for model folders."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import numpy as np

from nnet.devices import Device
from nnet.errors import ConfigError, FormatError, located
from nnet.formats.io.files import input_name
from nnet.formats.io.jobs import job
from nnet.formats.io.kinds import names_audio
from nnet.formats.tables.specifiers import parse_rspecifier
from nnet.formats.tables.table import RandomAccessTable, TableWriter, read_table
from nnet.network import compute_all, read
from nnet.outcomes import Outcomes
from nnet.overlap import writing_behind
from nnet.runtime.options import ComputeOptions, EmbedOptions
from nnet.tasks.preparing import for_inference


@job()
def compute_table(
    model: str | Path,
    feats: str | Path,
    output: str | Path,
    *,
    ivectors: str | Path | None = None,
    online_ivectors: str | Path | None = None,
    utt2spk: str | Path | None = None,
    device: str | Device = "cpu",
    precision: str = "float32",
    profile: bool = False,
    allow_pipes: bool | None = None,
    **options: Any,
) -> None:
    """nnet-compute: write a table with the output for each utterance. The keywords are that program's flags.

    `model` is a .raw or .mdl, and `feats` a table of features; or it is a model folder, and `feats` is audio.
    An utterance that does not suit the job is skipped and counted, as in Kaldi.
    """
    if os.path.isdir(model):
        from nnet.tasks.audio_tables import compute_from_audio

        if ivectors or online_ivectors or "online_ivector_period" in options:
            raise ConfigError(f"{model}: a folder makes its own i-vectors; to give others, name its network's file")
        compute_from_audio(model, feats, output, utt2spk, device, precision, profile, allow_pipes, options)
        return
    network = read(model, device)  # before the options are checked, because a misspelt folder has further ones
    settings = ComputeOptions.from_keywords(options)
    if online_ivectors and (ivectors or not settings.online_ivector_period):
        raise ConfigError("--online-ivectors needs a positive --online-ivector-period, and cannot go with --ivectors")
    options |= {"node": "output", "online_ivector_period": settings.online_ivector_period if online_ivectors else 0}
    if settings.use_priors and network.transitions is None:
        raise FormatError(
            f"{input_name(model)}: this is a raw network, not an acoustic model (.mdl), so it has no priors"
        )
    network = for_inference(network, input_name(model), settings.node, precision)
    with located(input_name(model)):
        network.context()  # this refuses a network that cannot run, before any table is opened
    utterances = _Utterances(feats, allow_pipes)
    with ExitStack() as stack:
        writer = stack.enter_context(TableWriter(output, "matrix", allow_pipes))
        stack.enter_context(utterances)
        table = None
        if ivectors:
            table = stack.enter_context(RandomAccessTable(ivectors, "vector", utt2spk, allow_pipes))
        elif online_ivectors:
            table = stack.enter_context(RandomAccessTable(online_ivectors, "matrix", None, allow_pipes))
        with network.profiled(profile), located(utterances.name), writing_behind(writer.write) as write:
            for key, rows in compute_all(network, utterances.with_ivectors(table), page_locked=True, **options):
                write(key, rows)


@job()
def embed_table(
    model: str | Path,
    feats: str | Path,
    output: str | Path,
    *,
    device: str | Device = "cpu",
    precision: str = "float32",
    profile: bool = False,
    allow_pipes: bool | None = None,
    **options: Any,
) -> None:
    """nnet-xvector-compute: write a table with an embedding for each utterance. The arguments are `compute_table`'s."""
    if os.path.isdir(model):
        from nnet.tasks.audio_tables import embed_from_audio

        embed_from_audio(model, feats, output, device, precision, profile, allow_pipes, options)
        return
    network = read(model, device)
    settings = EmbedOptions.from_keywords(options)
    network = for_inference(network, input_name(model), settings.node, precision)
    utterances = _Utterances(feats, allow_pipes)
    with TableWriter(output, "vector", allow_pipes) as writer, utterances, network.profiled(profile):
        for key, rows in utterances:
            if len(rows) < settings.min_chunk_size and not settings.pad_input:
                utterances.skip(f"Minimum chunk size of {settings.min_chunk_size} is greater than the length of {key}")
                continue
            with located(f"{utterances.name}: key '{key}'"):
                embedding = network.embed(rows, settings.chunk_size, settings.min_chunk_size, settings.pad_input)
            writer.write(key, embedding)


class _Utterances(Outcomes):
    """The (key, features) of a table, without the empty ones."""

    def __init__(self, feats: str | Path, allow_pipes: bool | None) -> None:
        if names_audio(str(feats)) or os.path.isdir(feats):
            raise ConfigError(f"{feats}: a network's file takes features; for audio, give the model's whole folder")
        specifier = parse_rspecifier(feats)
        super().__init__(input_name(specifier.archive or specifier.script))
        self._table = read_table(feats, "matrix", allow_pipes)

    def __iter__(self) -> Iterator[tuple[str, np.ndarray]]:
        with closing(self._table):  # type: ignore[type-var]
            for key, feats in self.counted(self._table):
                if len(feats):
                    yield key, feats
                else:
                    self.skip(f"Zero-length utterance: {key}")

    def with_ivectors(self, ivectors: RandomAccessTable | None) -> Iterator[tuple]:
        for key, feats in self:
            if ivectors is None:
                yield key, feats, None
            elif key in ivectors:
                yield key, feats, ivectors[key]
            else:
                self.skip(f"No iVector available for utterance {key}")
