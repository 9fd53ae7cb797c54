from pathlib import Path

import pytest
from support import calls

import envyard as ey

HOSTILE = '</script><img src=x onerror="window.hit=1">[bold red]x[/] [/nope] \x1b]0;hit\x07 <!--<script>'


class Ladder(ey.ToolEnv):
    async def env_response(self, messages, state):
        return ey.Step(await super().env_response(messages, state), reward=0.25)


def look(word: str) -> str:
    """Looks it up."""
    return f"found {word}"


def ladder():
    def correct(reply, answer):
        if answer == 5:
            raise RuntimeError("the grader broke")
        return float(reply == f"it is {answer}")

    rows = [{"question": str(i), "answer": i, "task": HOSTILE if i % 2 else "even"} for i in range(12)]
    return Ladder(rows, ey.Rubric([correct]), [look])


def player(good):
    def model(messages):
        number = int(messages[0]["content"])
        if len(messages) == 1:
            return calls(("look", {"word": f"word{number}"})) | {"reasoning_content": f"pondering {number}"}
        return f"it is {number}" if number < good else HOSTILE

    return model


@pytest.fixture
def runs():
    """Two runs of 12 tasks by 2 rollouts. The first has 2 tasks right and the second 10; task 5 fails."""
    for name, good in (("a", 2), ("b", 11)):
        ey.evaluate(ladder(), player(good), rollouts_per_example=2, output_dir=f"runs/{name}", progress=False)
    return Path("runs")
