"""Lhotse's manifests: cuts, or supervisions with their recordings in a file beside them. A supervision is an utterance.

A cut holds its recording, and its supervisions, whose times count from the cut's start.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from nnet.corpora.layouts.json_lines import SUFFIXES, objects_in
from nnet.corpora.source import GivenUtterance, Source
from nnet.errors import FormatError


def listings(source: Source) -> list[Path]:
    """In a folder, one manifest is taken. Several are its splits, among which the user must choose."""
    manifests = [path for path in source.files if path.name.lower().endswith(SUFFIXES)]
    if source.is_folder:
        manifests = [path for path in manifests if re.search("cuts|supervisions", path.name)]
    if len(manifests) != 1:
        return []
    _, first = next(objects_in(manifests[0]), ("", {}))
    return manifests if first.keys() & {"supervisions", "recording_id", "tracks"} and "id" in first else []


def read(listing: Path, source: Source) -> Iterator[GivenUtterance]:
    recordings = {}
    beside = listing.with_name(listing.name.replace("supervisions", "recordings"))
    if beside != listing:
        recordings = {str(each.get("id")): each for _, each in objects_in(beside)}
    for place, item in objects_in(listing):
        with source.problems.noted("row"):
            try:
                if "recording_id" in item:
                    yield _utterance(item, recordings[item["recording_id"]], 0.0, place, listing, source)
                else:
                    for each in item["supervisions"]:
                        yield _utterance(each, item["recording"], item["start"], place, listing, source)
            except (LookupError, TypeError, ValueError, AttributeError) as cause:
                raise FormatError(
                    f"{place}: expected a plain cut, or a supervision of a listed recording: {cause!r}"
                ) from None


def _utterance(
    supervision: dict[str, Any], recording: dict[str, Any], offset: float, place: str, listing: Path, source: Source
) -> GivenUtterance:
    if any(each["name"] != "Resample" for each in recording.get("transforms") or []):
        raise FormatError(f"{place}: its recording is perturbed, so its times are not the file's; list the plain one")
    channels = supervision.get("channel", 0)
    channel = channels[0] if isinstance(channels, list) else channels
    (file,) = (each for each in recording["sources"] if channel in each["channels"])
    if file["type"] != "file":
        raise FormatError(f"{place}: its audio comes from a {file['type']}; only files can be read")
    start = offset + supervision["start"]
    audio, end = source.find_audio(file["source"], listing, place), start + supervision["duration"]
    segment = source.recording(audio, place, str(supervision["id"]), start, end, file["channels"].index(channel))
    return GivenUtterance(segment, str(supervision.get("text") or ""), str(supervision.get("speaker") or ""))
