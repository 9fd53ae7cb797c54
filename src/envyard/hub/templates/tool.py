"""Look a price up with a tool, and work out a total."""

from random import Random
from typing import Any

import envyard as ey


def price_of(item: str, state: dict[str, Any]) -> str:
    """Look up an item's price in euros.

    Args:
        item: Its code, such as A17.
    """
    info = state["info"]
    return str(info["price"]) if item == info["item"] else f"There is no item {item}."


def correct(reply: str, answer: str) -> float:
    return float(reply == answer)


def oracle(messages: list[ey.Message], info: dict[str, Any]) -> str | ey.Message:
    if messages[-1]["role"] == "tool":
        return str(info["count"] * int(messages[-1]["content"]))
    return {"tool_calls": [{"name": "price_of", "arguments": {"item": info["item"]}}]}


@ey.entry_point
def load_environment(num_eval_examples: int = 50, seed: int = 0) -> ey.Environment:
    rng, rows = Random(seed), []
    for number in range(1000 + num_eval_examples):
        item, price, count = f"A{number}", rng.randrange(100, 1000), rng.randrange(2, 10)
        info = {"item": item, "price": price, "count": count}
        question = f"What do {count} of {item} cost?"
        rows.append({"question": question, "answer": str(count * price), "info": info})
    return ey.ToolEnv(
        dataset=rows[num_eval_examples:],
        eval_dataset=rows[:num_eval_examples],
        system_prompt="Use the tool, and then reply with the number alone.",
        tools=[price_of],
        rubric=ey.Rubric([correct]),
        max_turns=4,
        oracle=oracle,
        forfeit_reward=0.0,  # for a reply that hangs or crashes the environment
    )
