"""tau-bench's retail domain as a module, for docs/tools.md. Its checkout must be on the PYTHONPATH."""

import sys
from typing import Any
from unittest.mock import MagicMock

import envyard as ey

State = dict[str, Any]
STOP = "###STOP###"


class Retail(ey.ToolEnv):
    async def setup_state(self, state: State) -> ey.Step:
        wish = state["info"]["instruction"]
        state["chat"] = [{"role": "system", "content": f"{wish} When it is done, say only {STOP}"}]
        return ey.Step(await customer("How can I help?", state, scripted=wish))

    async def env_response(self, messages: list[ey.Message], state: State) -> list[ey.Message]:
        if messages[-1].get("tool_calls"):
            return await super().env_response(messages, state)
        return await customer(messages[-1]["content"], state, scripted=STOP)


async def customer(said: str, state: State, scripted: str) -> list[ey.Message]:
    state["chat"].append({"role": "user", "content": said})
    state["chat"].append(answer := await ey.ask("user", state["chat"], default=scripted))
    state["done"] = STOP in answer["content"]
    return [{"role": "user", "content": answer["content"]}]


def oracle(messages: list[ey.Message], info: State) -> str | ey.Message:
    left = info["actions"][sum(message["role"] == "assistant" for message in messages) :]
    calls = [{"name": action["name"], "arguments": action["kwargs"]} for action in left[:1]]
    return {"role": "assistant", "tool_calls": calls} if calls else "Done. " + " ".join(info["outputs"])


def load_environment() -> ey.Environment:
    sys.modules["litellm"] = MagicMock()  # its own client, which would reach outside when imported
    from tau_bench.envs.retail import data, tasks_test, tools, wiki

    by_name = {tool.get_info()["function"]["name"]: tool for tool in tools.ALL_TOOLS}

    def shop(state: State) -> Any:
        return state.get("shop") or state.setdefault("shop", data.load_data())

    def offer(tool: Any) -> ey.Tool:
        return ey.Tool(tool.get_info(), lambda state, /, **arguments: tool.invoke(shop(state), **arguments))

    def solved(state: State, info: State) -> bool:
        wanted = data.load_data()
        for action in info["actions"]:
            by_name[action["name"]].invoke(wanted, **action["kwargs"])
        said = " ".join(m["content"] for m in state["chat"] if m["role"] == "user").lower().replace(",", "")
        return shop(state) == wanted and all(output.lower() in said for output in info["outputs"])

    prompt = [{"role": "system", "content": wiki.WIKI}]
    rows = [{"prompt": prompt, "info": task.model_dump()} for task in tasks_test.TASKS_TEST]
    return Retail(rows, ey.Rubric([solved]), [*map(offer, by_name.values())], max_turns=30, oracle=oracle)
