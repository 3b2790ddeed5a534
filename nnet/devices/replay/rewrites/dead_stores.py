"""What is written to a temporary and never read is not computed."""

from __future__ import annotations

from collections import defaultdict

from nnet.devices.commands import Launch
from nnet.devices.device import Buffer, Command, Matrix, Product
from nnet.devices.replay.recording import Handover, Temporary
from nnet.devices.replay.rewrites.composition import with_results
from nnet.devices.replay.rewrites.overlap import covers, overlap

_MOST_LOOKS = 8  # wanted views that a write is compared with; a recurrence has very many, and the nearest matter


def drop_dead_stores(commands: list[Command]) -> list[Command]:
    """Goes back from the end of the list, and keeps track of the views whose present contents will be read."""
    wanted: dict[Buffer, list[Matrix]] = defaultdict(list)

    def is_wanted(out: Matrix) -> bool:
        return not isinstance(out.buffer, Temporary) or any(overlap(out, x) for x in reversed(wanted[out.buffer]))

    kept = []
    for command in reversed(commands):
        written = command.writes()
        needed = [number for number, out in enumerate(written) if is_wanted(out)]
        if not needed and not isinstance(command, Handover):
            continue
        if isinstance(command, Launch) and len(needed) < len(written):
            command = with_results(command, needed)
        if isinstance(command, Launch) or (isinstance(command, Product) and command.has_one_result):
            for out in command.writes():  # they write every element of these views
                views = wanted[out.buffer]
                views[-_MOST_LOOKS:] = [x for x in views[-_MOST_LOOKS:] if not covers(out, x)]
        for x in command.reads():
            if isinstance(x.buffer, Temporary):
                wanted[x.buffer].append(x)
        kept.append(command)
    return kept[::-1]
