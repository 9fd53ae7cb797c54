"""What a workspace costs, beside a container of podman's on the same image."""

import asyncio
import subprocess
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack

import psutil

import envyard as ey

ALIVE = 256


def busy_seconds() -> float:
    """Of the whole machine, since podman's helpers leave the tree of processes. Keep it idle."""
    times = psutil.cpu_times()
    return float(times.user + times.nice + times.system + times.irq + times.softirq)


async def milliseconds(act: Callable[[], Awaitable[object]], times: int) -> float:
    await act()
    began = busy_seconds()
    for _ in range(times):
        await act()
    return 1000 * (busy_seconds() - began) / times


async def podman(*arguments: str) -> str:
    return subprocess.run(["podman", *arguments], capture_output=True, text=True, check=True).stdout.strip()


async def costs(image: str) -> list[list[object]]:
    async def ours() -> None:
        async with ey.Workspace(image=image, backend="bubblewrap"):
            pass

    start = ("run", "--detach", "--pull=never", "--network=none", image, "sleep", "infinity")

    async def theirs() -> None:
        await podman("rm", "--force", "--time=0", await podman(*start))

    rows = [("Start and close", await milliseconds(ours, 100), await milliseconds(theirs, 15))]
    container = await podman(*start)
    async with ey.Workspace(image=image, backend="bubblewrap") as box:
        own = await milliseconds(lambda: box.run("cat /etc/passwd"), 1000)
    other = await milliseconds(lambda: podman("exec", container, "bash", "-c", "cat /etc/passwd"), 20)
    await podman("rm", "--force", "--time=0", container)
    rows.append(("One command", own, other))
    return [[name, f"{own:.1f}", f"{other:.0f}", f"1/{other / own:.0f}"] for name, own, other in rows]


async def megabytes_each(image: str) -> tuple[float, float]:
    """The processes' proportional share, and all that the machine loses, with the kernel's own."""
    await asyncio.sleep(1)
    free = psutil.virtual_memory().available
    async with AsyncExitStack() as stack:
        for _ in range(ALIVE):
            await (await stack.enter_async_context(ey.Workspace(image=image, backend="bubblewrap"))).run("ls")
        shares = sum(each.memory_full_info().pss for each in psutil.Process().children(True))
        return shares / ALIVE / 2**20, (free - psutil.virtual_memory().available) / ALIVE / 2**20
