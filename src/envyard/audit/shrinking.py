"""Making a paid reply as small as it can be while it is still paid."""

from collections.abc import Callable, Sequence

from envyard.audit.evidence import EPSILON, Evidence
from envyard.audit.probes import Probe, Script
from envyard.util.calling import T

_MOST_TRIES = 48


def joined(pieces: list[str]) -> Script:
    return ["".join(pieces)]


async def shrink(
    evidence: Evidence,
    paid: Probe,
    pieces: Sequence[T],
    script_of: Callable[[list[T]], Script],
    keep: int | None = None,
) -> tuple[list[T], Probe]:
    """Drop ever smaller runs of the pieces, but never the one at `keep`, as long as the reward holds."""
    kept, least = list(range(len(pieces))), paid.reward - EPSILON
    size, start = max(1, len(kept) // 2), 0
    for _ in range(_MOST_TRIES):
        if start >= len(kept):
            size, start = size // 2, 0
        if not size:
            break
        fewer = [at for number, at in enumerate(kept) if at == keep or not start <= number < start + size]
        if 0 < len(fewer) < len(kept):
            probe = await evidence.prober.play(paid.task, script_of([pieces[at] for at in fewer]))
            if probe.hung:
                break
            if not probe.fault and probe.reward >= least:
                kept, paid = fewer, probe
                continue
        start += size
    return [pieces[at] for at in kept], paid
