import asyncio
import resource
import signal
from collections import Counter
from pathlib import Path

import pytest
from support import (
    DOUBLING,
    cli,
    double,
    lines_in,
    refusal,
    saved,
    start_cli,
    strict_json,
    wait_until,
    write_module,
)

import envyard as ey


def keys(folder="run"):
    return [(row["example_id"], row["rollout_index"]) for row in saved(folder)]


def grid(tasks, size=1):
    return [(task, index) for task in range(tasks) for index in range(size)]


def asked(endpoint):
    return Counter(body["messages"][0]["content"] for body in endpoint.bodies)


def begin(endpoint, source=DOUBLING, script=None, **options):
    return endpoint.play(write_module(source), script, save=True, output_dir="run", **options)


@pytest.mark.parametrize("how", [signal.SIGINT, signal.SIGKILL])
def test_resuming_keeps_what_was_finished_and_does_the_rest(endpoint, how):
    endpoint.script = lambda body: asyncio.sleep(0.02, double(body))
    flags = ["-a", '{"n": 60}', "-r", 2, "-c", 4, "-o", "run"]
    with start_cli("eval", write_module(DOUBLING), *endpoint.flags, *flags) as run:
        wait_until(lambda: lines_in("run/results.jsonl") > 10)
        run.send_signal(how)
        run.communicate()
    finished = Path("run/results.jsonl").read_bytes()
    Path("run/results.jsonl").write_bytes(finished + finished[:50])
    endpoint.bodies.clear()
    done = cli("eval", "--resume", Path("run").absolute(), "--json", cwd="/")
    assert (done.returncode, strict_json(done.stdout)["scored"], keys()) == (0, 120, grid(60, 2))
    assert 0 < len(endpoint.bodies) == 120 - finished.count(b"\n")
    assert Path("run/results.jsonl").read_bytes().startswith(finished)


def test_a_full_disk_stops_the_run_and_it_resumes(endpoint):
    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (6000, 6000))

    flags = ["-a", '{"n": 30}', "-o", "run"]
    no_caches = {"PYTHONDONTWRITEBYTECODE": "1"}
    done = cli("eval", write_module(DOUBLING), *endpoint.flags, *flags, preexec_fn=fill_disk, env=no_caches)
    assert (done.returncode, "Cannot write to run/results.jsonl" in done.stderr) == (2, True)
    kept = len(saved())
    endpoint.bodies.clear()
    assert (ey.evaluate(resume="run").summary.scored, keys()) == (30, grid(30))
    assert 0 < len(endpoint.bodies) == 30 - kept < 30


def test_errors_are_redone_and_a_finished_run_is_left_alone(endpoint):
    run = begin(endpoint, script=lambda b: refusal(500, "") if double(b) == "2" else double(b), retries=0)
    assert (run.summary.scored, run.summary.errors) == (3, 1)
    endpoint.script = double
    assert ey.evaluate(resume="run").summary.scored == 4
    assert (keys(), asked(endpoint)) == (grid(4), {"0": 1, "1": 2, "2": 1, "3": 1})
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    Path("custom.py").unlink()
    done = cli("eval", "--resume", "run", "--json", env={"NUM_EXAMPLES": "99"})
    assert (done.returncode, strict_json(done.stdout)["avg_reward"], len(endpoint.bodies)) == (0, 1, 5)
    assert before == {path: path.read_bytes() for path in Path("run").iterdir()}


def test_larger_counts_extend_a_run_and_other_changes_are_refused(endpoint):
    begin(endpoint, num_examples=2)
    summary = ey.evaluate(resume="run", num_examples=-1, rollouts_per_example=2).summary
    assert (summary.scored, summary.pass_at_k, keys()) == (8, {"1": 1, "2": 1}, grid(4, 2))
    assert len(endpoint.bodies) == 8
    for change in ({"num_examples": 3}, {"model": "oracle"}, {"temperature": 1}, {"env_args": {"n": 9}}):
        with pytest.raises(ey.UsageError, match=r"not lower it|start a new run"):
            ey.evaluate(resume="run", **change)


FLAKY = """
def grade(reply):
    return float(open("grader").read())

def ranked(replies):
    return [grade(reply) * i for i, reply in enumerate(replies)]

class Chat(ey.MultiTurnEnv):
    def env_response(self, messages, state):
        return open("observation").read()

def load_environment(kind):
    rows = [{"question": "0"}, {"question": "1"}]
    if kind == "chat":
        return Chat(rows, ey.Rubric([grade]), 3)
    return ey.SingleTurnEnv(rows, ey.Rubric([ranked if kind == "group" else grade]), deterministic=False)
"""


@pytest.mark.parametrize("kind", ["single", "chat", "group"])
def test_where_only_grading_failed_the_saved_reply_is_graded_again(endpoint, kind):
    Path("observation").write_text("more")
    run = begin(
        endpoint, FLAKY, lambda _: f"r{len(endpoint.bodies)}", env_args={"kind": kind}, rollouts_per_example=2
    )
    assert run.summary.errors == 4
    before, paid = saved(), len(endpoint.bodies)
    Path("grader").write_text("1")
    assert (ey.evaluate(resume="run").summary.scored, len(endpoint.bodies)) == (4, paid)
    for key in ("completion", "token_usage", "stop_condition"):
        assert [row[key] for row in saved()] == [row[key] for row in before]


def test_a_saved_conversation_that_no_longer_fits_is_played_anew(endpoint):
    Path("observation").write_text("more")
    begin(endpoint, FLAKY, lambda _: "x", env_args={"kind": "chat"})
    Path("grader").write_text("1")
    Path("observation").write_text("other")
    assert (ey.evaluate(resume="run").summary.scored, len(endpoint.bodies)) == (2, 12)


def test_a_group_with_an_error_keeps_its_other_replies_and_is_scored_again(endpoint):
    Path("grader").write_text("1")
    options = {"env_args": {"kind": "group"}, "rollouts_per_example": 3, "retries": 0, "concurrency": 1}
    run = begin(endpoint, FLAKY, lambda _: refusal(500, "") if len(endpoint.bodies) == 4 else "x", **options)
    assert [r.reward for r in run.rollouts] == [0, 1, 2, None, 0, 1]
    assert [r.reward for r in ey.evaluate(resume="run").rollouts] == [0, 1, 2, 0, 1, 2]
    assert (asked(endpoint), keys()) == ({"0": 3, "1": 4}, grid(2, 3))


GENERATED = """
def load_environment():
    generate = lambda rng, difficulty: {"question": "1", "answer": str(2 * rng.randint(1, 9))}
    return ey.SingleTurnEnv(generate=generate, rubric=ey.Rubric([lambda: 1]))
"""


@pytest.mark.parametrize("source", [DOUBLING, GENERATED], ids=["rows", "generated"])
def test_changed_tasks_are_refused(endpoint, source):
    begin(endpoint, source, num_examples=3)
    before = saved()
    write_module(source.replace("2 *", "30 *"))
    with pytest.raises(ey.UsageError, match="tasks have changed"):
        ey.evaluate(resume="run", num_examples=4)
    assert saved() == before
    write_module(source)
    assert ey.evaluate(resume="run", num_examples=4).summary.scored == 4


def test_a_run_has_one_writer_and_a_slow_rollout_holds_up_only_itself(endpoint):
    endpoint.script = lambda body: asyncio.sleep(100 * (len(endpoint.bodies) == 1), double(body))
    with start_cli("eval", write_module(DOUBLING), *endpoint.flags, "-r", 3, "-c", 2, "-o", "run") as run:
        try:
            wait_until(lambda: lines_in("run/results.jsonl") == 11)
            with pytest.raises(ey.UsageError, match="Another process"):
                ey.evaluate(resume="run")
        finally:
            run.kill()


def test_a_wrong_key_stops_the_run_and_it_resumes(endpoint):
    def script(body):
        right = endpoint.requests[-1].headers["Authorization"] == "Bearer right"
        return double(body) if right else refusal(401, "no")

    endpoint.script = script
    done = cli("eval", write_module(DOUBLING), *endpoint.flags, "-o", "run", env={"OPENAI_API_KEY": "wrong"})
    assert (done.returncode, saved()) == (2, [])
    assert "refused the key in OPENAI_API_KEY" in done.stderr
    assert (cli("eval", "--resume", "run", env={"OPENAI_API_KEY": "right"}).returncode, keys()) == (
        0,
        grid(4),
    )


def test_a_token_budget_stops_the_run_and_wastes_no_reply(endpoint):
    with pytest.raises(ey.UsageError, match="budget of 95 is spent"):
        begin(endpoint, env_args={"n": 20}, token_budget=95)
    assert len(saved()) == len(endpoint.bodies) == 10
    assert (ey.evaluate(resume="run").summary.scored, len(endpoint.bodies)) == (20, 20)
