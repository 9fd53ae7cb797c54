import os
import socket
import subprocess
import time

import pytest
from bridges.parity import (
    CASES,
    DRIVERS,
    GAMES,
    QUIET,
    REWARDS,
    as_message,
    kind,
    light_venv,
    served,
    write_mix,
)
from support import calls, in_turn, play

import envyard as ey
from envyard.bridges.openenv import openenv_url


def remote(url, model, args=None, **options):
    return play(url, model, env_args=args, **options).rollouts


def case_model():
    """Plays CASES in order, if each row's rollouts come one at a time."""
    waiting = [reply for case in CASES for reply in case.replies]
    return lambda messages: as_message(waiting.pop(0) if waiting else "stop")


def test_a_served_module_evaluates_as_it_does_directly():
    options = {"split": "train", "num_examples": 3, "rollouts_per_example": 3, "concurrency": 1}
    direct = play(write_mix(), case_model(), **options).rollouts
    with served("mix.toml") as server:
        far = remote(server.url, case_model(), **options)
    assert [rollout.reward for rollout in direct][:8] == REWARDS
    for name in ("task_id", "reward", "metrics", "prompt", "completion", "tool_defs", "tags", "is_truncated"):
        assert [getattr(r, name) for r in far] == [getattr(r, name) for r in direct], name
    assert {rollout.answer for rollout in far} == {None}


def test_a_single_turn_reply_keeps_its_finish_reason_and_a_token_is_sent(endpoint, monkeypatch):
    endpoint.script = lambda _: {"role": "assistant", "content": "cut", "finish_reason": "length"}
    with served(GAMES, *kind("levels"), env={**os.environ, "ENVYARD_TOKEN": "sesame"}) as server:
        with pytest.raises(ey.UsageError, match=r"wants a token.*ENVYARD_TOKEN"):
            remote(server.url, in_turn("a"))
        monkeypatch.setenv("ENVYARD_TOKEN", "sesame")
        (rollout,) = remote(server.url, "scripted", base_url=endpoint.url, num_examples=1, difficulty=3)
    assert rollout.reward == -0.5 and rollout.prompt[0]["content"].startswith("Say 3.")


def test_an_episode_is_scored_as_it_stands_and_a_lost_server_is_an_error():
    with served(GAMES, *kind("multi")) as server:
        env = ey.load(openenv_url.__file__, url=server.url)
        with ey.Game(env, env.task("train", 0)) as game:
            game.reset()
            game.step("a")
            assert game.score().reward == 1.125  # as it stands

        def killer(messages):
            server.send_signal(2)
            server.wait()
            return "stop"

        (rollout,) = remote(server.url, killer, num_examples=1)
    assert rollout.reward is None and "shutting down" in rollout.error.message


def test_what_is_no_openenv_server_is_named(endpoint):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        closed = f"http://127.0.0.1:{unused.getsockname()[1]}"
        for url, words in [
            (closed, "Is the server running"),
            (endpoint.url, "goes after -b"),
            ("http://", "host:port"),
        ]:
            with pytest.raises(ey.UsageError, match=words):
                ey.load(openenv_url.__file__, url=url)


@pytest.mark.slow
def test_environments_on_openenvs_own_server_are_played_by_their_schemas():
    def slow(messages):
        time.sleep(3)  # longer than the server waits for a pong
        return "bye"

    command = [light_venv(), "-P", DRIVERS / "openenv_server.py"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env={**os.environ, **QUIET}) as server:
        try:
            url = f"http://127.0.0.1:{int(server.stdout.readline())}"
            echoes = remote(f"{url}/echo", in_turn("hello", "bye"), num_examples=3)  # on one seat
            (last,) = remote(f"{url}/echo", in_turn("hi"), {"reward": "last", "max_turns": 3}, num_examples=1)
            (patient,) = remote(f"{url}/echo", slow, num_examples=1)
            (broken,) = remote(f"{url}/echo", in_turn("raise"), num_examples=1)
            moves = in_turn("north", '{"x": 2}', '```json\n{"x": 2, "y": 3}\n```')
            (walk,) = remote(f"{url}/walk", moves, num_examples=1)
            (adder,) = remote(
                f"{url}/adder", in_turn(calls(("add", '{"a": 20, "b": 22}')), "42"), num_examples=1
            )
        finally:
            server.kill()
    assert sorted((r.prompt[0]["content"], r.reward) for r in echoes) == [(f"Seed {n}", 8) for n in range(3)]
    assert (last.reward, last.stop_condition) == (2, "max_turns")
    assert patient.reward == 3
    assert broken.reward is None and "It broke" in broken.error.message
    assert walk.reward == 6 and '"required":["x","y"]' in walk.prompt[0]["content"]
    assert "no action" in walk.completion[1]["content"] and "['y']" in walk.completion[3]["content"]
    assert adder.tool_defs[0]["name"] == "add" and "42" in adder.completion[1]["content"]
