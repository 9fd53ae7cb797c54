"""However a run was stopped, resuming asks for no reply that it has had."""

import asyncio
import json
import resource
import signal
from pathlib import Path

import pytest
from support import DOUBLING, cli, refusal, saved, start_cli, wait_until, write_module

import envyard as ey

GROUPS = """
def load_environment():
    company = lambda replies: [len(replies)] * len(replies)
    return ey.SingleTurnEnv([{"question": str(i)} for i in range(4)], ey.Rubric([company]))
"""
LONG = """
class Chat(ey.MultiTurnEnv):
    def env_response(self, messages, state):
        return "more"

def load_environment():
    return Chat([{"question": "q"}], ey.Rubric([lambda completion: len(completion)]), 30)
"""


def begin(endpoint, source, script=None, **options):
    return endpoint.play(write_module(source), script, save=True, output_dir="run", retries=0, **options)


def test_a_failed_request_costs_its_group_only_that_request(endpoint):
    def script(body):
        is_first = sum(each["messages"] == body["messages"] for each in endpoint.bodies) == 2
        return refusal(500, "down") if is_first else "x"

    assert begin(endpoint, GROUPS, script, rollouts_per_example=64).summary.errors == 4
    assert [r.reward for r in ey.evaluate(resume="run").rollouts] == [64] * 256
    assert len(endpoint.bodies) == 256 + 4


def test_a_budget_below_one_groups_cost_still_gets_on(endpoint):
    limits = {"token_budget": 300, "concurrency": 4}
    with pytest.raises(ey.UsageError, match="budget"):
        begin(endpoint, GROUPS, lambda _: "x", rollouts_per_example=64, num_examples=1, **limits)
    assert saved() == []
    assert ey.evaluate(resume="run", concurrency=4, token_budget=400).summary.avg_reward == 64
    assert len(endpoint.bodies) == 64 and not Path("run/unfinished.jsonl").exists()


def test_an_episode_goes_on_from_the_turn_that_failed(endpoint):
    run = begin(endpoint, LONG, lambda _: refusal(500, "down") if len(endpoint.bodies) == 30 else "x")
    assert run.summary.errors == 1
    assert (ey.evaluate(resume="run").summary.avg_reward, len(endpoint.bodies)) == (59, 31)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_an_episode_goes_on_from_where_the_run_was_ended(endpoint, how):
    endpoint.script = lambda _: asyncio.sleep(100) if len(endpoint.bodies) == 20 else "x"
    journal = Path("run/unfinished.jsonl")
    with start_cli("eval", write_module(LONG), *endpoint.flags, "-o", "run") as run:
        wait_until(lambda: journal.exists() and journal.read_text().count('"content":"x"') >= 19)
        run.send_signal(how)
        run.communicate()
    assert (ey.evaluate(resume="run").summary.avg_reward, len(endpoint.bodies)) == (59, 31)


def test_changed_code_is_warned_of_and_recorded(endpoint):
    begin(endpoint, DOUBLING, num_examples=2)
    assert "rescore" not in cli("eval", "--resume", "run", "-n", 3).stderr
    write_module(DOUBLING.replace("reply == answer", "0.5"))
    done = cli("eval", "--resume", "run", "-n", 4)
    assert done.returncode == 0 and "has changed" in done.stderr and "envyard rescore run" in done.stderr
    assert json.loads(Path("run/metadata.json").read_text())["code_changed"] is True


def test_a_disk_that_is_still_full_costs_no_request_and_no_summary(endpoint):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    flags = [*endpoint.flags, "-a", '{"n": 40}', "-o", "run"]
    assert cli("eval", write_module(DOUBLING), *flags, preexec_fn=fill_disk).returncode == 2
    before = {file: file.read_bytes() for file in Path("run").glob("*.json*")}
    endpoint.bodies.clear()
    assert cli("eval", "--resume", "run", preexec_fn=fill_disk).returncode == 2
    assert endpoint.bodies == [] and before == {file: file.read_bytes() for file in before}


def test_a_resume_that_replaces_nothing_only_appends(endpoint):
    begin(endpoint, DOUBLING, num_examples=2)
    file = Path("run/results.jsonl").stat().st_ino
    assert ey.evaluate(resume="run", num_examples=4).summary.scored == 4
    assert Path("run/results.jsonl").stat().st_ino == file
