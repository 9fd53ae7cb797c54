"""An episode's start against a fresh AppWorld process, on the demo's tasks."""

import argparse
import asyncio
import os
import subprocess
import tempfile
from contextlib import AsyncExitStack
from statistics import median
from time import perf_counter

import psutil

from benchmarks.common import machine, table
from envyard.core.types import Reply
from envyard.modules.venvs import interpreter_for
from envyard.rollout.loop import LiveRollout
from envyard.rollout.opening import open_environment
from envyard.rollout.settings import EnvSpec

CODE = "print(apis.supervisor.show_profile())"
FRESH = f"""
import sys
from appworld import AppWorld
print(AppWorld(sys.argv[1], experiment_name=sys.argv[2]).execute({CODE!r}).replace("\\n", ""), flush=True)
sys.stdin.read()
"""


def pss_mb(processes: list[psutil.Process]) -> float:
    return float(sum(process.memory_full_info().pss for process in processes)) / 2**20


def fresh(python: str, root: str, task_id: str) -> tuple[float, float]:
    """Seconds until its first output, and its memory then."""
    with tempfile.TemporaryDirectory() as output:
        env, pipe, began = os.environ | {"APPWORLD_ROOT": root}, subprocess.PIPE, perf_counter()
        command = [python, "-c", FRESH, task_id, output]
        with subprocess.Popen(command, env=env, stdin=pipe, stdout=pipe, text=True) as process:
            assert process.stdout and "Tester" in process.stdout.readline()
            return perf_counter() - began, pss_mb([psutil.Process(process.pid)])


async def main(episodes: int, processes: int) -> None:
    spec = EnvSpec.of("appworld-tasks", env_args={"demo": True, "code_blocks": True})
    async with AsyncExitStack() as stack:
        handle = await stack.enter_async_context(open_environment(spec))
        task = await handle.task("eval", 0)
        family = psutil.Process().children(recursive=True)
        [root] = (process.cwd() for process in family if "serve" in process.cmdline())
        idle, seconds = pss_mb(family), []
        for _ in range(episodes):
            play, began = LiveRollout(handle, task), perf_counter()
            stack.callback(play.close)
            await play.reset()
            step = await play.step(Reply({"role": "assistant", "content": f"```python\n{CODE}\n```"}))
            seconds.append(perf_counter() - began)
            assert "Tester" in step.messages[0]["content"]
        each = (pss_mb(psutil.Process().children(recursive=True)) - idle) / episodes
    theirs = [fresh(interpreter_for(spec.source), root, task.id) for _ in range(processes)]
    slow, large = map(median, zip(*theirs, strict=True))
    rows = [
        ("A fresh AppWorld process", f"{slow:.2f} s", f"{large:.0f} MB"),
        ("An episode here", f"{median(seconds):.2f} s", f"{each:.0f} MB"),
        ("Ratio", f"{slow / median(seconds):.1f}", f"{large / each:.1f}"),
    ]
    print(table(["", "To the first output, median", "Memory per live episode"], rows))
    print(f"The warm process and the workers take {idle:.0f} MB, once. {machine()}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=16)
    parser.add_argument("--processes", type=int, default=3)
    asyncio.run(main(**vars(parser.parse_args())))
