"""The floor: ask, compare and write a line, with nothing else."""

import asyncio
import sys

import aiohttp
import msgspec
import uvloop


async def main(url: str, count: int, turns: int, concurrency: int) -> None:
    tasks = iter(range(count))

    async def player() -> None:
        for index in tasks:
            messages = [{"role": "user", "content": f"What is {index} + {index}?"}]
            for turn in range(turns):
                if turn:
                    messages.append({"role": "user", "content": "Again."})
                body = msgspec.json.encode({"model": "instant", "messages": messages})
                async with session.post(f"{url}/chat/completions", data=body) as response:
                    messages.append(msgspec.json.decode(await response.read())["choices"][0]["message"])
            reward = float(messages[-1]["content"] == str(2 * index))
            results.write(msgspec.json.encode({"id": index, "messages": messages, "reward": reward}) + b"\n")

    with open("results.jsonl", "wb", buffering=0) as results:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(player() for _ in range(min(count, concurrency))))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])))
