"""Two games of a few one-word turns. One wrong word ends a game with 0; a clean run earns 1."""

from random import Random
from typing import Any

Turn = tuple[str, int]  # what is shown, and the right action


class Quiz:
    action_names: list[str]

    def deal(self, rng: Random, difficulty: int) -> list[Turn]:
        raise NotImplementedError

    def reset(self, seed: int | None = None, difficulty: int = 0) -> str:
        self.turns = self.deal(Random(seed), difficulty)
        return self.turns[0][0]

    def step(self, action: int) -> tuple[str, float, bool, bool, dict[str, Any]]:
        if action != self.turns[0][1]:
            return "Wrong.", 0.0, True, False, {}
        self.turns.pop(0)
        return (self.turns[0][0], 0.0, False, False, {}) if self.turns else ("Right.", 1.0, True, False, {})

    def has_won(self) -> bool:
        return not self.turns

    def best_action(self) -> str:
        return self.action_names[self.turns[0][1]]


class Lamp(Quiz):
    """Say where the lamp is. Each level adds a turn, and from level 2 the last one asks about the first."""

    action_names = ["left", "right"]

    def deal(self, rng: Random, difficulty: int) -> list[Turn]:
        sides = [rng.randrange(2) for _ in range(2 + difficulty)]
        turns = [(f"The lamp is on the {self.action_names[side]}. Left or right?", side) for side in sides]
        if difficulty >= 2:
            turns[-1] = "The lamp is back where it was at first. Left or right?", sides[0]
        return turns


class Sorter(Quiz):
    """Say what kind of thing a word is. The answer is not in the text, so copying does not help."""

    action_names = ["animal", "food"]
    things = (
        "dog cat horse lion tiger bear wolf fox mouse monkey zebra elephant owl eagle snake spider",
        "bread cheese rice pasta pizza soup cake apple banana carrot butter cookie salad noodle pie sandwich",
    )

    def deal(self, rng: Random, difficulty: int) -> list[Turn]:
        kinds = [rng.randrange(2) for _ in range(2)]
        return [(f"The word is {rng.choice(self.things[k].split())}. Animal or food?", k) for k in kinds]
