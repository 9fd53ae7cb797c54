"""`envyard cache`."""

from envyard.sandbox import cache
from envyard.ui.summary import columns
from envyard.util.files import cache_dir
from envyard.util.text import say


def _megabytes(size: float) -> str:
    return f"{size / 2**20:,.0f} MB"


def cache_command(*, prune: bool = False) -> None:
    """Show what the cache holds.

    Args:
        prune: Remove every venv, set of packages and image that is not in use. Each is made again if needed.
    """
    cap = cache.cap()
    if prune:
        removed = cache.prune(-1)
        say(f"Removed {len(removed):,} entries, of {_megabytes(sum(each.size for each in removed))}.")
    entries, rows = cache.entries(), [["what", "entries", "size"]]
    for kind in cache.KINDS:
        sizes = [each.size for each in entries if each.kind == kind]
        rows.append([kind, f"{len(sizes):,}", _megabytes(sum(sizes))])
    others = (
        path for path in sorted(cache_dir().glob("*")) if not any(map(path.match, cache.KINDS.values()))
    )
    rows += [[path.name, "", _megabytes(cache.size_of(path))] for path in others if path.is_dir()]
    say(f"{cache_dir()}\n{columns(rows)}")
    say(f"Venvs, packages and images are kept below {cap / 2**30:g} GB, which ENVYARD_CACHE_GB sets.")
