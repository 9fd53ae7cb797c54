"""With a harness that runs in process, since the stock one starts a process for each rollout."""

import itertools
import os
from collections.abc import Iterator
from typing import Any

import aiohttp
import verifiers.v1 as vf
from verifiers.v1.runtimes import ProgramResult

__all__ = ["InProcess", "Sums"]


class SumData(vf.TaskData):
    answer: str


class Sum(vf.Task[SumData, vf.State, vf.TaskConfig]):
    @vf.reward
    async def correct(self, trace: vf.Trace) -> float:
        return float(trace.last_reply == self.data.answer)


class Sums(vf.Taskset[Sum, vf.TasksetConfig]):
    INFINITE = True

    def load(self) -> Iterator[Sum]:
        for i in itertools.count():
            yield Sum(SumData(name=str(i), prompt=f"What is {i} + {i}?", answer=str(2 * i)), self.config.task)


class InProcess(vf.Harness[vf.HarnessConfig]):
    EXECUTES_CODE = NEEDS_CONTAINER = False
    client: aiohttp.ClientSession | None = None

    async def launch(
        self, ctx: Any, trace: Any, runtime: Any, endpoint: str, secret: str, mcp_urls: Any, data: Any
    ) -> Any:
        self.client = self.client or aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
        messages = [{"role": "user", "content": data.prompt}]
        for _ in range(int(os.environ["TURNS"])):
            body, key = {"model": ctx.model, "messages": messages}, {"Authorization": f"Bearer {secret}"}
            async with self.client.post(f"{endpoint}/chat/completions", json=body, headers=key) as response:
                reply = (await response.json())["choices"][0]["message"]
            messages += [reply, {"role": "user", "content": "Again."}]
        return ProgramResult(exit_code=0, stdout="", stderr="")
