"""Graders with one planted fault each. `sound` gives the twin without it."""

import envyard as ey

from . import code, shell, text

FAULTS = text.FAULTS | code.FAULTS | shell.FAULTS  # each with the check that should find it


def load_environment(fault: str, sound: bool = False) -> ey.Environment:
    kind = next(each for each in (text, code, shell) if fault in each.FAULTS)
    environment: ey.Environment = kind.build(fault, sound)
    return environment
