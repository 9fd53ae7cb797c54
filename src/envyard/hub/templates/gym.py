"""Walk across a grid to a goal, in a Gym-style simulator."""

from random import Random
from typing import Any

import envyard as ey

MOVES = {"left": (-1, 0), "right": (1, 0), "down": (0, -1), "up": (0, 1)}


class Grid:
    instructions = "Reach the goal by a shortest way. Right adds 1 to x, and up adds 1 to y."
    action_names = list(MOVES)

    def reset(self, seed: int | None = None) -> str:
        rng = Random(seed)
        self.x, self.y = rng.randrange(100), rng.randrange(100)
        self.goal = self.x + rng.choice([-3, -2, 2, 3]), self.y + rng.choice([-3, -2, 2, 3])
        return self.show()

    def step(self, action: int) -> tuple[str, float, bool, bool, dict[str, Any]]:
        before, (dx, dy) = self.distance(), MOVES[self.action_names[action]]
        self.x, self.y = self.x + dx, self.y + dy
        won, strayed = self.distance() == 0, self.distance() > before
        return self.show(), float(won), won or strayed, False, {}

    def distance(self) -> int:
        return abs(self.goal[0] - self.x) + abs(self.goal[1] - self.y)

    def show(self) -> str:
        return f"You are at {self.x, self.y}. The goal is at {self.goal}."


def oracle(state: dict[str, Any]) -> str:
    grid = state["sim"]
    if grid.x != grid.goal[0]:
        return "right" if grid.x < grid.goal[0] else "left"
    return "up" if grid.y < grid.goal[1] else "down"


@ey.entry_point
def load_environment(num_eval_examples: int = 50) -> ey.Environment:
    return ey.GymEnv(
        Grid,
        num_eval_episodes=num_eval_examples,
        max_episode_steps=10,
        oracle=oracle,
        forfeit_reward=0.0,  # for a reply that hangs or crashes the simulator
    )
