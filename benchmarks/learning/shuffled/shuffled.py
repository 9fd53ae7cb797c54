"""The control: rlve, with each group's rewards dealt out at random. Its metrics stay true."""

import random
from typing import Any

import envyard as ey


class Shuffled(ey.Mix):
    def __init__(self, env: Any) -> None:
        super().__init__(env.parts, env.weights)
        self.has_group_rewards = True

    def score_group(
        self, task: ey.Task, transcripts: list[ey.Transcript], scores: list[ey.Score]
    ) -> list[ey.Score]:
        dealt = random.sample(scores, len(scores))
        return [ey.Score(other.reward, own.metrics) for own, other in zip(scores, dealt, strict=True)]


def load_environment(**arguments: Any) -> ey.Environment:
    return Shuffled(ey.load("rlve", **arguments))
