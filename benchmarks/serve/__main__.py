"""Prints the table of docs/serve.md. Exits with 1 if `envyard serve` loses a session."""

import argparse
import asyncio
import json
import os
import resource
import subprocess
import sys
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import aiohttp
import psutil

from benchmarks.common import machine, peer_bin, table
from envyard.rollout.blocking import run_main

HERE = Path(__file__).parent
OURS = "envyard serve, workers on"
ROUNDS = 9
QUIET = {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off", "DO_NOT_TRACK": "1"}


class Round(NamedTuple):
    rate: float  # steps per CPU-second
    lost: int
    megabytes: float


Rounds = dict[str, list[Round]]  # by server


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


async def play_round(server: psutil.Process, lines: list[Any], episodes: int, turns: int) -> Round:
    before = cpu_seconds(server)
    plays = (play(line, n * episodes % 19_000, episodes, turns) for n, line in enumerate(lines))
    lost = sum(map(bool, await asyncio.gather(*plays, return_exceptions=True)))
    rate = (len(lines) - lost) * episodes * turns / max(0.01, cpu_seconds(server) - before)
    return Round(rate, lost, sum(process.memory_full_info().pss for process in family(server)) / 1e6)


async def measure(commands: dict[str, list[str]], sessions: int, episodes: int, turns: int) -> Rounds:
    """All sessions stay open throughout. The servers take turns, so that a slow spell falls on all."""
    rounds: Rounds = {name: [] for name in commands}
    async with AsyncExitStack() as stack:
        http = aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        servers = {name: stack.enter_context(started(command)) for name, command in commands.items()}
        await stack.enter_async_context(http)
        lines = {
            name: await asyncio.gather(*(http.ws_connect(f"{url}/ws") for _ in range(sessions)))
            for name, (url, _) in servers.items()
        }
        for each in (1, *[episodes] * ROUNDS):  # the first warms up
            for name, (_, server) in servers.items():
                rounds[name].append(await play_round(server, lines[name], each, turns))
        await asyncio.gather(*(line.close() for own in lines.values() for line in own))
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
        episodes = max(1, args.messages // (turns + 1))
        for name, rounds in run_main(measure(commands, args.sessions, episodes, turns)).items():
            rates[name], lost = median(r.rate for r in rounds[1:]), max(r.lost for r in rounds)
            lost_by_us += lost * (name == OURS)
            ratio = f"{rates[OURS] / rates[name]:.2f}" if rates[name] else "-"
            rows.append([turns, name, lost, f"{rates[name]:,.0f}", ratio, f"{rounds[-1].megabytes:.0f}"])
    header = ["Turns", "Server", "Sessions lost", "Steps per CPU-second", "envyard's ratio to it", "MB"]
    print(f"{args.sessions:,} sessions; {machine()}\n\n{table(header, rows)}")
    sys.exit(bool(lost_by_us))


if __name__ == "__main__":
    main()
