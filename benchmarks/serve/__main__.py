"""Prints the table of docs/serve.md. Exits with 1 if `envyard serve` loses a session."""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks.common import machine, peer_bin, table
from envyard.rollout.blocking import run_main

HERE = Path(__file__).parent
OURS = "envyard serve, workers on"
QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "DO_NOT_TRACK": "1"}


class Round(NamedTuple):
    rate: float  # steps per CPU-second
    lost: int
    megabytes: float


@contextmanager
def started(command: list[str]) -> Iterator[tuple[str, psutil.Process]]:
    env = {name: value for name, value in (os.environ | QUIET).items() if name != "ENVYARD_TOKEN"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as server:
        try:
            url = next(line.split()[-1] for line in server.stderr or () if line.startswith("Serving"))
            yield url, psutil.Process(server.pid)
        finally:
            server.terminate()
            server.communicate()


def family(server: psutil.Process) -> list[psutil.Process]:
    return [server, *server.children(recursive=True)]


def cpu_seconds(server: psutil.Process) -> float:
    return float(sum(sum(process.cpu_times()[:4]) for process in family(server)))


async def play(line: Any, first: int, episodes: int, turns: int) -> None:
    """Raises unless every answer is the right one for this session."""

    async def say(kind: str, **data: object) -> Any:
        await line.send_json({"type": kind, "data": data})
        return (await line.receive_json(timeout=60))["data"]

    for index in range(first, first + episodes):
        assert (await say("reset", index=index))["observation"]["messages"][0]["content"] == f"Task {index}"
        for turn in range(1, turns):
            text = f"Turn {turn} of {index}"
            assert (await say("step", content=text))["observation"]["messages"][0]["content"] == text
        last = await say("step", content="Done")
        assert last["done"] and last["reward"] == 1


async def measure(url: str, server: psutil.Process, sessions: int, messages: int, turns: int) -> list[Round]:
    """All sessions stay open throughout. A first round warms up, and three count."""
    episodes, rounds = max(1, messages // (turns + 1)), []
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as http:
        lines = await asyncio.gather(*(http.ws_connect(f"{url}/ws") for _ in range(sessions)))
        for each in (1, episodes, episodes, episodes):
            before = cpu_seconds(server)
            plays = (play(line, n * each % 19_000, each, turns) for n, line in enumerate(lines))
            lost = sum(map(bool, await asyncio.gather(*plays, return_exceptions=True)))
            rate = (sessions - lost) * each * turns / max(0.01, cpu_seconds(server) - before)
            rounds.append(Round(rate, lost, sum(p.memory_full_info().pss for p in family(server)) / 1e6))
        await asyncio.gather(*(line.close() for line in lines))
    return rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sessions", type=int, default=1000)
    parser.add_argument("--messages", type=int, default=11, help="for each session, in each round")
    args = parser.parse_args()
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most, 65536), most))
    peer = [str(peer_bin("openenv==0.10.0", "uvloop") / "python"), "-P", str(HERE / "echo_openenv.py")]
    ours = [sys.executable, "-m", "envyard", "serve", str(HERE / "echo_envyard.py"), "--port", "0"]
    rows, lost_by_us = [], 0
    for turns in (10, 1):
        commands = {
            OURS: [*ours, "-a", json.dumps({"turns": turns}), "--max-sessions", str(args.sessions)],
            "OpenEnv 0.10.0": [*peer, "sync", str(turns), str(args.sessions)],
            "OpenEnv 0.10.0, async environment": [*peer, "async", str(turns), str(args.sessions)],
        }
        rates = {}
        for name, command in commands.items():
            with started(command) as (url, server):
                rounds = run_main(measure(url, server, args.sessions, args.messages, turns))
            rates[name], lost = median(r.rate for r in rounds[1:]), max(r.lost for r in rounds)
            lost_by_us += lost * (name == OURS)
            ratio = f"{rates[OURS] / rates[name]:.2f}" if rates[name] else "-"
            rows.append([turns, name, lost, f"{rates[name]:,.0f}", ratio, f"{rounds[-1].megabytes:.0f}"])
    header = ["Turns", "Server", "Sessions lost", "Steps per CPU-second", "envyard's ratio to it", "MB"]
    print(f"{args.sessions:,} sessions; {machine()}\n\n{table(header, rows)}")
    sys.exit(bool(lost_by_us))


if __name__ == "__main__":
    main()
