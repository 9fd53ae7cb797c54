import json
import subprocess
from random import Random

import pytest
from support import play

import envyard as ey
from envyard.modules.find import find
from envyard.modules.venvs import interpreter_for

pytestmark = pytest.mark.slow

MOVES = {
    "FrozenLake-v1": ["left", "down", "right", "up"],
    "Taxi": ["south", "north", "east", "west", "pickup", "dropoff"],
    "Blackjack-v1": ["stick", "hit"],
    "CliffWalking": ["up", "right", "down", "left"],
    "CartPole-v1": ["0", "1"],
    "GuessTheNumber-v0": [f"[{n}]" for n in range(1, 21)],
    "Blackjack-v0": ["[hit]", "[stand]"],
    "2048-v0-easy": ["[up]", "[down]", "[left]", "[right]"],
}

# Runs in the module's venv, with nothing of ours between the actions and the simulators.
DIRECTLY = """
import json, sys, gymnasium, textarena

moves, episodes = json.load(sys.stdin)
results = []
for name, seed, actions in episodes:
    if "-v0" in name:
        env = textarena.make(name)
        env.reset(num_players=1, seed=seed)
        done = [env.step(action)[0] for action in actions]
        results.append([[env.close()[0][0] if ended else 0, ended] for ended in done])
    else:
        env = gymnasium.make(name)
        env.reset(seed=seed)
        results.append([env.step(moves[name].index(action))[1:3] for action in actions])
print(json.dumps(results))
"""


def run(model, count, **args):
    return play("gym-games", model, env_args=args, num_examples=count, concurrency=64)


def test_64_interleaved_episodes_equal_the_simulators_driven_directly():
    rng = Random(0)
    signs = ["frozen lake", "taxi", "Hit to take", "cliff", "whole number", "Guess", "Blackjack", "2048"]

    def model(messages):
        names = (name for name, sign in zip(MOVES, signs, strict=True) if sign in messages[0]["content"])
        return rng.choice(MOVES[next(names)])

    args = {"games": list(MOVES), "max_episode_steps": 40}
    rollouts = play("gym-games", model, env_args=args, num_examples=64, concurrency=64, workers=1).rollouts
    episodes = [
        [r.info["env_type"], r.info["seed"], [m["content"] for m in r.completion if m["role"] == "assistant"]]
        for r in rollouts
    ]
    command = [interpreter_for(find("gym-games")), "-c", DIRECTLY]
    direct = subprocess.run(
        command, input=json.dumps([MOVES, episodes]), stdout=subprocess.PIPE, text=True, check=True
    )
    assert [[[turn.reward, turn.terminated] for turn in r.turns] for r in rollouts] == json.loads(
        direct.stdout
    )
    assert all(r.reward == sum(turn.reward for turn in r.turns) for r in rollouts)
    assert all(r.is_truncated == (not r.turns[-1].terminated and len(r.turns) == 40) for r in rollouts)


def test_the_simulators_own_time_limit_truncates():
    [rollout] = run(lambda _: "north", 1, games="Taxi").rollouts
    assert (rollout.reward, rollout.turns[-1].terminated, rollout.turns[-1].truncated) == (-200, False, True)


@pytest.mark.parametrize("action_tools", [False, True])
def test_the_oracle_solves_the_deterministic_games(action_tools):
    games = ["FrozenLake-v1", "Taxi", "CliffWalking", "lamp", "sorter"]
    result = run(
        "oracle", 40, games=games, game_kwargs={games[0]: {"is_slippery": False}}, action_tools=action_tools
    )
    assert (result.summary.scored, result.summary.avg_metrics["success"]) == (40, 1)
    means = {name: part.mean for name, part in result.summary.by_tag["env_type"].items()}
    assert (means["FrozenLake-v1"], means["CliffWalking"], means["Taxi"] > 3) == (1, -13, True)


def test_giving_up_never_beats_playing():
    rollouts = run(lambda _: "?", 3, games=["CliffWalking", "Taxi", "Blackjack"]).rollouts
    assert [r.reward for r in rollouts] == [-500, -500, -1]


def test_lamp_gets_longer_and_needs_memory_at_higher_levels():
    env = ey.load("gym-games")

    def reward(index, difficulty):
        with ey.Game(env, env.task("train", index, difficulty)) as game:
            step = game.reset()
            while not step.done:  # reads only the latest message
                step = game.step("right" if "the right" in step.messages[-1]["content"] else "left")
            return game.score().reward

    shares = [sum(reward(index, level) for index in range(200)) / 200 for level in (0, 1, 2, 4)]
    assert shares == pytest.approx([1, 1, 0.5, 0.5], abs=0.1)
    assert shares[:2] == [1, 1]


@pytest.mark.parametrize(
    ("args", "told"),
    [
        ({"games": "CartPol-v1"}, 'Did you mean "CartPole-v1"'),
        ({"games": "TicTacToe-v0"}, "cannot be played alone"),
        ({"games": "GuessWho-v0"}, "hosted model"),
        ({"games": "Taxi", "game_kwargs": {"wheels": 3}}, "wheels"),
    ],
)
def test_bad_games_are_refused_before_the_model_is_asked(args, told):
    with pytest.raises(ey.UsageError, match=told):
        run(lambda _: pytest.fail("asked"), 1, **args)
