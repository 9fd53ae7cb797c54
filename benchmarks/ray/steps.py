"""Run inside the cluster's namespaces: play trivial steps, and print what they cost, as JSON."""

import asyncio
import json
import sys
from contextlib import AsyncExitStack, suppress
from time import perf_counter, process_time

import psutil

import envyard as ey
from envyard.core.types import Reply
from envyard.rollout.loop import LiveRollout
from envyard.rollout.opening import open_environment
from envyard.rollout.settings import EnvSpec

TURNS = 20


class Echo(ey.MultiTurnEnv):
    def env_response(self, messages: list[ey.Message], state: dict[str, object]) -> str:
        return "x" * 200


def load_environment() -> ey.Environment:
    return Echo([{"question": "?"}], max_turns=TURNS)


def cpu_seconds() -> float:
    """Of every process in the PID namespace: the run, the workers and all of Ray."""
    total = 0.0
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            total += sum(process.cpu_times()[:4])
    return total


async def measure(ray: str | None, concurrency: int, seconds: float) -> dict[str, float]:
    async with AsyncExitStack() as stack:
        opening = perf_counter()
        handle = await stack.enter_async_context(open_environment(EnvSpec.of(__file__, ray=ray)))
        opened, task = perf_counter() - opening, await handle.task("eval", 0)

        async def steps_until(deadline: float) -> int:
            steps = 0
            while perf_counter() < deadline:
                play = LiveRollout(handle, task)
                step = await play.reset()
                while not step.done:
                    step = await play.step(Reply({"role": "assistant", "content": "y" * 200}))
                await play.finish()
                play.close()
                steps += len(play.transcript.turns)
            return steps

        async def window(players: int, length: float) -> tuple[int, float, float, float]:
            """Steps, and seconds: of the clock, of all CPU and of this process's."""
            everyone, began, own = cpu_seconds(), perf_counter(), process_time()
            counts = await asyncio.gather(*(steps_until(began + length) for _ in range(players)))
            await asyncio.sleep(0 if players else length)
            wall, own = perf_counter() - began, process_time() - own
            return sum(counts), wall, cpu_seconds() - everyone, own

        await window(concurrency, 1)
        _, quiet, background, _ = await window(0, seconds / 2)
        steps, wall, everyone, own = await window(concurrency, seconds)
    return {
        "all": (everyone - background / quiet * wall) / steps,
        "own": own / steps,
        "rate": steps / wall,
        "idle": background / quiet,
        "opened": opened,
    }


if __name__ == "__main__":
    import uvloop

    print(json.dumps(uvloop.run(measure(sys.argv[1] or None, int(sys.argv[2]), float(sys.argv[3])))))
