"""Helper models: `ey.ask` and `--roles`."""

import asyncio
import json
from itertools import count
from pathlib import Path

import pytest
from support import SMALL_MODEL, cli, doubling, play, refusal, saved, strict_json, write_module

import envyard as ey
from envyard.ui.transcript import parts

CHAT = """
class Chat(ey.MultiTurnEnv):
    async def setup_state(self, state):
        return ey.Step((await ey.ask("user", "Speak first."))["content"])

    async def env_response(self, messages, state):
        state["done"] = len(messages) > 4
        try:
            return (await ey.ask("user", messages))["content"]
        except Exception:
            return "swallowed"
        finally:
            if state["done"] and os.path.exists("crash"):
                os.remove("crash")
                os._exit(1)

def load_environment(weight=1, **options):
    rows = [{"question": "Chat.", "answer": "x"}]
    return Chat(rows, ey.Rubric([ey.Judge()], weights=[weight]), oracle=lambda: "hello", **options)
"""


@pytest.fixture
def roles(endpoint):
    """The user never says the same twice, so only the record can make a replay agree."""
    numbers = count()
    endpoint.script = lambda body: f"said {next(numbers)}" if body["model"] == "u" else "yes"
    tables = {"user": {"model": "u", "price": "1000,2000"}, "judge": {"model": "j"}}
    return {role: table | {"base_url": endpoint.url} for role, table in tables.items()}


def run(roles, **options):
    return play(write_module(CHAT), "oracle", roles=roles, **options)


@pytest.mark.parametrize("workers", [0, 1])
def test_calls_are_recorded_shown_and_counted_by_role(endpoint, roles, workers):
    done = run(roles, workers=workers)
    [rollout], used = done.rollouts, done.summary.roles
    assert rollout.prompt[-1] == {"role": "user", "content": "said 0"} and rollout.reward == 1
    assert [(c.role, c.turn) for c in rollout.helper_calls] == [
        ("user", 0),
        ("user", 1),
        ("user", 2),
        ("judge", 2),
    ]
    assert (used["user"].calls, used["user"].usage.input_tokens, used["judge"].cost) == (3, 21, None)
    assert used["user"].cost == pytest.approx(3 * (7 * 1000 + 3 * 2000) / 1e6)
    assert done.summary.usage.input_tokens == 0
    shown = [block.text for block in parts(rollout) if block.kind == "helper"]
    assert shown[:2] == ["user: Speak first.", "said 0"] and len(shown) == 8


def test_rescoring_asks_only_what_is_new(endpoint, roles):
    done = cli(
        "eval",
        write_module(CHAT),
        "-m",
        "oracle",
        "-r",
        2,
        "--roles",
        json.dumps(roles),
        "--output-dir",
        "run",
    )
    assert "role user" in done.stdout and len(endpoint.bodies) == 8, done.stderr
    again = cli("rescore", "run", "-a", '{"weight": 3}', "--output-dir", "again")
    assert [row["reward"] for row in saved("again")] == [3, 3] and len(endpoint.bodies) == 8, again.stderr
    assert saved("again")[0]["helper_calls"] == saved()[0]["helper_calls"]
    cli("rescore", "run", "--roles", json.dumps({"judge": roles["judge"] | {"model": "other"}}))
    assert [body["model"] for body in endpoint.bodies[8:]] == ["other", "other"]


def test_a_failure_is_an_error_even_if_swallowed_and_resuming_asks_only_the_rest(endpoint, roles):
    script = endpoint.script
    endpoint.script = lambda body: refusal(500, "down") if len(endpoint.bodies) == 3 else script(body)
    [rollout] = run(roles, retries=0, save=True, output_dir="run").rollouts
    assert rollout.reward is None and 'The role "user"' in rollout.error.message
    assert ey.evaluate(resume="run").summary.avg_reward == 1
    assert [body["model"] for body in endpoint.bodies] == ["u", "u", "u", "u", "j"]
    with pytest.raises(ey.UsageError, match='keeps the model and the sampling_args of its role "user"'):
        ey.evaluate(resume="run", roles={"user": "local:other"})


def test_a_helper_gets_the_policys_retries(endpoint, roles):
    script = endpoint.script
    endpoint.script = lambda body: (
        script(body) if endpoint.bodies[1:] else refusal(429, "slow", {"Retry-After": "0"})
    )
    assert run(roles).summary.avg_reward == 1


def test_a_replay_after_a_workers_death_asks_nothing_again(endpoint, roles):
    Path("crash").touch()
    [rollout] = run(roles).rollouts
    assert (rollout.reward, rollout.replays, len(endpoint.bodies)) == (1, 1, 4)


def test_a_slow_helper_is_waited_for(endpoint, roles):
    script = endpoint.script
    endpoint.script = lambda body: asyncio.sleep(5 * (len(endpoint.bodies) == 2), script(body))
    [rollout] = run(roles, step_timeout=1, env_args={"forfeit_reward": -1}).rollouts
    assert (rollout.reward, len(endpoint.bodies)) == (1, 4) and not rollout.replays


def test_helpers_draw_on_the_token_budget(endpoint, roles):
    flags = ["--roles", json.dumps(roles), "--token-budget", 15]
    done = cli("eval", write_module(CHAT), "-m", "oracle", *flags)
    assert "token budget of 15 is spent" in done.stderr and len(endpoint.bodies) <= 2


def test_the_environment_gives_defaults_which_the_run_may_replace(endpoint, roles):
    assert (
        run({"judge": roles["judge"] | {"model": "mine"}}, env_args={"roles": roles}).summary.avg_reward == 1
    )
    assert {body["model"] for body in endpoint.bodies} == {"u", "mine"}


@pytest.mark.parametrize(
    ("given", "said"),
    [
        (None, 'No model plays the role "user"'),
        (["user"], "roles must be an object"),
        ({"user": {"modle": "m"}}, 'Did you mean "model"'),
        ({"user": "oracle"}, 'not "oracle"'),
        ({"user": "gpt"}, 'The role "user".*OPENAI_API_KEY'),
    ],
)
def test_bad_roles_are_refused(given, said):
    with pytest.raises(ey.UsageError, match=said):
        run(given)


def test_a_roles_key_is_not_saved(endpoint, roles, monkeypatch):
    monkeypatch.setenv("USERS_KEY", key := "sk-of-the-user-0123456789")
    endpoint.script = lambda body: f"{key}\nVerdict: yes"
    run(roles | {"user": roles["user"] | {"api_key_var": "USERS_KEY"}}, save=True, output_dir="run")
    assert endpoint.requests[0].headers["Authorization"] == f"Bearer {key}"
    assert not any(key in file.read_text() for file in Path("run").iterdir())


def test_check_takes_roles(endpoint, roles):
    endpoint.script = lambda body: (
        "hm" if body["model"] == "u" else "yes" if ">\nhello\n<" in body["messages"][0]["content"] else "no"
    )
    done = cli("check", write_module(CHAT), "--roles", json.dumps(roles), "--json")
    assert strict_json(done.stdout)["ok"] and endpoint.bodies, done.stdout


def test_a_game_asks_the_environments_own_roles(roles):
    env = ey.load(write_module(CHAT), roles=roles)
    with ey.Game(env, env.task("eval", 0)) as game:
        assert game.reset().messages[-1]["content"] == "said 0"


@pytest.mark.slow
def test_a_local_model_plays_the_customer_and_rescoring_needs_no_model():
    user = {"model": f"local:{SMALL_MODEL}", "sampling_args": {"max_tokens": 12}}
    options = {"num_examples": 1, "env_args": {"max_turns": 4}, "save": True, "output_dir": "run"}
    first = play("support-desk", "oracle", roles={"user": user}, **options)
    assert first.summary.scored == 1 and first.summary.roles["user"].usage.output_tokens > 0
    no_models = {"HF_HOME": str(Path("empty").absolute()), "HF_HUB_CACHE": "empty", "HF_HUB_OFFLINE": "1"}
    done = cli("rescore", "run", "--output-dir", "again", env=no_models)
    assert saved("again")[0]["completion"] == saved()[0]["completion"], done.stderr
    assert saved("again")[0]["reward"] == saved()[0]["reward"]


@pytest.mark.parametrize("own", [["wolf", "seer"], {"first": "wolf"}])
def test_an_attribute_that_is_named_roles_for_another_reason_does_no_harm(own):
    env = doubling()
    env.roles = own
    assert play(env, "oracle").summary.avg_reward == 1
