"""The CPU of a step that does nothing, in local workers and on a confined Ray cluster of two nodes."""

import argparse
import json
import sys
from pathlib import Path

from benchmarks.common import machine, table
from benchmarks.ray.confined import ADDRESS, Confined, obstacle


def main(seconds: float, concurrency: list[int]) -> None:
    if why := obstacle():
        sys.exit(f"Ray runs only in a network namespace of its own, which cannot be made here: {why}")
    with Confined() as cluster:

        def measure(address: str, players: int) -> dict[str, float]:
            script = Path(__file__).with_name("steps.py")
            done = cluster.run([sys.executable, "-P", script, address, players, seconds])
            if done.returncode:
                sys.exit(done.stderr)
            return dict(json.loads(done.stdout.splitlines()[-1]))

        local = [measure("", players) for players in concurrency]
        for name in ("head", "other"):
            cluster.add_node(name)
        remote = [measure(ADDRESS, players) for players in concurrency]
    rows = []
    for players, here, there in zip(concurrency, local, remote, strict=True):
        costs = here["all"], there["all"], there["all"] - here["all"], here["own"], there["own"]
        rows.append(
            (players, *(f"{cost * 1000:.2f} ms" for cost in costs), f"{there['all'] / here['all']:.1f}")
        )
    header = [
        "In flight",
        "Local",
        "On Ray",
        "Ray adds",
        "The run's process, local",
        "On Ray",
        "Ratio, all CPU",
    ]
    print(table(header, rows))
    print(
        f"Ray idles at {remote[0]['idle']:.2f} cores, which is left out. Joining it and loading the module "
        f"takes {remote[0]['opened']:.1f} s, against {local[0]['opened']:.1f} s locally. {machine()}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=6)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 32, 512])
    main(**vars(parser.parse_args()))
