import asyncio
import random
from typing import Literal

import pytest
from support import calls, in_turn, play

import envyard as ey

ROWS = [{"question": "go", "answer": 3}]


class Counting(ey.MultiTurnEnv):
    cleaned = 0

    def setup_state(self, state):
        state["count"] = 0

    async def env_response(self, messages, state):
        await asyncio.sleep(0)
        state["count"] += 1
        state["done"] = messages[-1]["content"] == "stop"
        assert messages[-1]["content"] != "boom"
        return [{"role": "user", "content": f"{state['count']} {random.random()}"}]

    def cleanup(self, state):
        self.cleaned += 1


def counting(**options):
    return Counting(ROWS, ey.Rubric([lambda state: state["count"]]), max_turns=3, **options)


def roles(rollout):
    return " ".join(message["role"] for message in rollout.completion)


def test_the_last_action_at_the_turn_limit_is_executed_and_no_call_follows(endpoint):
    [rollout] = endpoint.play(counting(), lambda _: "more").rollouts
    assert (rollout.reward, len(endpoint.bodies)) == (3, 3)
    assert (rollout.is_truncated, rollout.stop_condition) == (True, "max_turns")
    assert roles(rollout) == "assistant user assistant user assistant"


def test_ending_on_the_last_allowed_turn_is_no_truncation():
    [rollout] = play(counting(), in_turn("a", "b", "stop")).rollouts
    assert (rollout.reward, rollout.is_truncated, rollout.stop_condition) == (3, False, "done")


def test_only_a_cut_reply_at_the_end_truncates(endpoint):
    cut = {"content": "a", "finish_reason": "length"}
    assert not endpoint.play(counting(), in_turn(cut, "stop")).rollouts[0].is_truncated
    [rollout] = endpoint.play(counting(), in_turn({**cut, "content": "stop"})).rollouts
    assert (rollout.reward, rollout.stop_condition, rollout.is_truncated) == (1, "max_tokens", True)


def test_an_exception_is_an_error_that_keeps_the_transcript_and_cleans_up():
    env = counting()
    [rollout] = play(env, in_turn("a", "boom")).rollouts
    assert (rollout.reward, rollout.error.error, env.cleaned) == (None, "AssertionError", 1)
    assert "env_response" in rollout.error.traceback
    assert rollout.completion[-1]["content"] == "boom"


def test_a_step_may_add_a_reward_and_replace_the_context():
    class Forgetful(ey.MultiTurnEnv):
        def env_response(self, messages, state):
            latest = [{"role": "user", "content": "again"}]
            return ey.Step(latest, reward=0.5, context=latest)

    seen = []
    [rollout] = play(Forgetful(ROWS, max_turns=2), lambda m: seen.append(len(m)) or "x").rollouts
    assert (seen, rollout.reward, [turn.reward for turn in rollout.turns]) == ([1, 1], 1, [0.5, 0.5])


def test_a_step_with_a_users_text_is_one_message_to_the_environment_too():
    class Counting(ey.MultiTurnEnv):
        def env_response(self, messages, state):
            return ey.Step("again", reward=len(messages))

    [rollout] = play(Counting(ROWS, max_turns=2), lambda _: "x").rollouts
    assert [turn.reward for turn in rollout.turns] == [2, 4]


def test_ones_own_loop_gives_what_an_evaluation_gives_and_leaves_random_alone():
    env = counting(oracle=lambda messages: "stop" if len(messages) > 2 else str(random.random()))
    [rollout] = play(env, "oracle").rollouts
    before = random.getstate()
    with ey.Game(env, env.task("eval", 0)) as game:
        step = game.reset()
        while not step.done:
            step = game.step(game.oracle())
        assert (game.score().reward, game.messages) == (2, rollout.prompt + rollout.completion)
    assert (random.getstate(), env.cleaned) == (before, 2)


def add(a: int, b: int = 1, mode: Literal["exact", "rough"] = "exact", *, state) -> int:
    """Add two numbers.

    Args:
        a: The first.
    """
    state["sum"] = a + b
    return a + b


async def fetch(page: str):
    """Fetch a page."""
    await asyncio.sleep(0)
    raise ey.InfraError("the service is down") if page == "down" else KeyError(page)


def tool_env(**options):
    return ey.ToolEnv(
        ROWS, ey.Rubric([lambda state, answer: state.get("sum") == answer]), [add, fetch], **options
    )


def test_a_tools_schema_comes_from_its_signature_and_hides_the_state(endpoint):
    [rollout] = endpoint.play(tool_env(), in_turn(calls(("add", '{"a": "2"}')), "3")).rollouts
    function = endpoint.bodies[0]["tools"][0]["function"]
    assert function["description"] == "Add two numbers."
    assert function["parameters"]["required"] == ["a"]
    assert function["parameters"]["properties"].keys() == {"a", "b", "mode"}
    assert function["parameters"]["properties"]["a"] == {"type": "integer", "description": "The first."}
    assert rollout.completion[1] == {"role": "tool", "tool_call_id": "id0", "content": "3"}
    assert (rollout.reward, rollout.tool_defs[0], rollout.metrics["tool_errors"]) == (1, function, 0)


@pytest.mark.parametrize(
    ("name", "arguments", "told"),
    [
        ("add", '{"a": ', "not valid JSON"),
        ("add", '"{\\"a\\": 2}"', "encoded once"),
        ("add", "[2]", "must be a JSON object"),
        ("add", "[" * 100_000, "nested too deeply"),
        ("add", '{"a": "two"}', "Expected `int`"),
        ("add", "", "missing required field `a`"),
        ("add", '{"a": 2, "state": {}}', "unknown field `state`"),
        ("ad", "{}", 'Did you mean "add"'),
        ("fetch", '{"page": "x"}', "KeyError: 'x'"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_call_goes_back_under_its_id_and_the_episode_goes_on(name, arguments, told):
    model = in_turn(calls((name, arguments), ("add", '{"a": 2}')), "done")
    [rollout] = play(tool_env(), model).rollouts
    assert rollout.completion[1]["tool_call_id"] == "id0"
    assert told in rollout.completion[1]["content"]
    assert (rollout.reward, rollout.metrics["tool_errors"], rollout.metrics["total_tool_calls"]) == (1, 1, 2)


def test_an_infra_error_in_a_tool_is_an_error():
    [rollout] = play(tool_env(), in_turn(calls(("fetch", '{"page": "down"}')))).rollouts
    assert (rollout.reward, rollout.error.error) == (None, "InfraError")


def test_tool_results_close_the_record_at_the_turn_limit():
    [rollout] = play(tool_env(max_turns=1), in_turn(calls(("add", '{"a": 2}')))).rollouts
    assert (roles(rollout), rollout.reward, rollout.is_truncated) == ("assistant tool", 1, True)


def test_an_episode_in_which_the_model_never_speaks_is_an_error():
    class Over(ey.Episode):
        def reset(self):
            return ey.Step([{"role": "user", "content": "too late"}], terminated=True)

        def step(self, message):
            raise AssertionError

    class FromScratch(ey.Environment):
        def size(self, split):
            return 1

        def task(self, split, index, difficulty=None):
            return ey.Task("only")

        def episode(self, task):
            return Over()

    [rollout] = play(FromScratch(), lambda _: "x").rollouts
    assert (rollout.reward, rollout.error.message) == (None, "The episode gave the model no chance to speak.")
