"""The rewrites of a recorded list, in their order."""

from __future__ import annotations

from nnet.devices.device import Command
from nnet.devices.replay.rewrites.copies import forward_copies
from nnet.devices.replay.rewrites.dead_stores import drop_dead_stores
from nnet.devices.replay.rewrites.merging import merge_kernels


def rewritten(commands: list[Command]) -> list[Command]:
    """Commands that give the same bits, with less work. Each rewrite may leave stores that nothing reads."""
    commands = drop_dead_stores(forward_copies(commands))
    return drop_dead_stores(merge_kernels(commands))
