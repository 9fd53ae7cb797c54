"""Find a secret number from hints, in several turns."""

import re
from random import Random
from typing import Any

import envyard as ey

LARGEST, TRIES = 1000, 10


class Guess(ey.MultiTurnEnv):
    def setup_state(self, state: dict[str, Any]) -> None:
        state.update(low=1, high=LARGEST, won=False)

    def env_response(self, messages: list[ey.Message], state: dict[str, Any]) -> str:
        said = self.parser.parse_answer(messages) or ""
        if not re.fullmatch(r"[0-9]{1,9}", said):
            return "That was no guess. Put one whole number in <guess></guess> tags."
        guess = int(said)
        if guess < state["answer"]:
            state["low"] = max(state["low"], guess + 1)
            return "Higher."
        if guess > state["answer"]:
            state["high"] = min(state["high"], guess - 1)
            return "Lower."
        state["won"] = state["done"] = True
        return "Right."


def correct(state: dict[str, Any]) -> float:
    return float(state["won"])


def oracle(state: dict[str, Any], parser: ey.Parser) -> str:
    return parser.format_answer(str((state["low"] + state["high"]) // 2))


@ey.entry_point
def load_environment(num_eval_examples: int = 50, seed: int = 0) -> ey.Environment:
    question = f"Find my number, from 1 to {LARGEST}, in {TRIES} guesses."
    rows = [{"question": question, "answer": n} for n in Random(seed).sample(range(1, LARGEST + 1), LARGEST)]
    parser = ey.XMLParser(["guess"])
    return Guess(
        dataset=rows[num_eval_examples:],
        eval_dataset=rows[:num_eval_examples],
        system_prompt=f"Reply in this format:\n{parser.get_format_str()}",
        parser=parser,
        rubric=ey.Rubric([correct]),
        max_turns=TRIES,
        oracle=oracle,
        forfeit_reward=0.0,  # for a reply that hangs or crashes the environment
    )
