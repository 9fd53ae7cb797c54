"""Real worker processes under code that hangs, crashes, blocks and leaks."""

import asyncio
import random
import signal
from contextlib import suppress
from pathlib import Path

import numpy
import psutil
import pytest
from support import cli, lines_in, play, saved, start_cli, strict_json, wait_until, write_module

import envyard as ey
from envyard.workers.launcher import Link

HAZARDS = """
import ctypes, subprocess

def note(name, text=""):
    with open(name, "a") as file:
        file.write(f"{text}\\n")

def act(word):
    if word == "spin":
        note("spinning")
        sum(range(10**12))
    elif word == "swallow":
        while True:
            try:
                time.sleep(100)
            except BaseException:
                return
    elif word == "exit":
        os._exit(3)
    elif word == "segfault":
        ctypes.string_at(0)
    elif word == "hoard":
        hoard = [b"x" * 2**22 for _ in range(500)]
        time.sleep(100)
    elif word == "too much":
        bytearray(2**60)

class Game(ey.MultiTurnEnv):
    def setup_state(self, state):
        state["rolls"] = []
        note("opened")

    def env_response(self, messages, state):
        act(messages[-1]["content"])
        state["rolls"].append(random.random())
        return str(state["rolls"] if self.honest else os.getpid())

    def cleanup(self, state):
        note("closed")

def load_environment(turns=3, honest=True, **options):
    rows = [{"question": str(i)} for i in range(8)]
    if turns == 1:
        return ey.SingleTurnEnv(rows, ey.Rubric([lambda reply: act(reply) or 1]), **options)
    Game.honest = honest
    return Game(rows, ey.Rubric([lambda state: len(state["rolls"]) == turns]), turns, **options)
"""


def sabotage(word, turn):
    """Task 0 says the word at this turn, while the others wait for their replies."""

    async def script(body):
        if len(body["messages"]) != 2 * turn + 1:
            return "fine"
        guilty = body["messages"][0]["content"] == "0"
        await asyncio.sleep(0.1 if guilty else 0.15)
        return word if guilty else "fine"

    return script


def hazardous(endpoint, word, turns=3, workers=1, **args):
    options = {"env_args": {"turns": turns, **args}, "step_timeout": 1.5, "memory_limit": 300}
    return endpoint.play(
        write_module(HAZARDS), sabotage(word, turns // 2), workers=workers, **options
    ).rollouts


@pytest.mark.parametrize("turns", [1, 3])
@pytest.mark.parametrize(
    ("word", "error"),
    [
        ("spin", "StepTimeout"),
        ("swallow", "StepTimeout"),
        ("exit", "WorkerCrash"),
        ("segfault", "WorkerCrash"),
        ("hoard", "MemoryLimit"),
        ("too much", "MemoryError"),
    ],
)
def test_a_fatal_step_costs_one_rollout_and_nobody_is_asked_twice(endpoint, word, error, turns):
    guilty, *others = hazardous(endpoint, word, turns)
    assert (guilty.reward, guilty.error.error, guilty.completion[-1]["content"]) == (None, error, word)
    assert [r.reward for r in others] == [1] * 7
    assert len(endpoint.bodies) == 7 * turns + turns // 2 + 1


@pytest.mark.parametrize("word", ["spin", "exit"])
def test_with_a_forfeit_reward_a_fatal_step_is_scored_and_counted(endpoint, word, start_method):
    rollouts = hazardous(endpoint, word, workers=None, forfeit_reward=-2)
    assert [(r.reward, r.metrics["forfeit"]) for r in rollouts] == [(-2, 1)] + [(1, 0)] * 7


def test_the_error_says_how_the_process_died(endpoint, start_method):
    assert "exited with code 3" in hazardous(endpoint, "exit", turns=1)[0].error.message
    assert "SIGSEGV" in hazardous(endpoint, "segfault", turns=1)[0].error.message


def test_neighbours_that_cannot_be_replayed_get_errors_and_never_a_forfeit(endpoint):
    rollouts = hazardous(endpoint, "exit", honest=False, forfeit_reward=0)
    assert [r.error and r.error.error for r in rollouts] == [None] + ["Diverged"] * 7
    rollouts = hazardous(endpoint, "exit", deterministic=False, forfeit_reward=0)
    assert [r.error and r.error.error for r in rollouts] == [None] + ["WorkerLost"] * 7


@pytest.mark.parametrize("option", [{"deterministic": False}, {"isolated": True}])
def test_episodes_that_cannot_be_replayed_get_their_own_workers(endpoint, option):
    _, *others = hazardous(endpoint, "exit", workers=None, honest=False, **option)
    assert [r.reward for r in others] == [1] * 7


def test_an_isolated_episode_never_reuses_a_process(endpoint):
    _, *others = hazardous(endpoint, "fine", workers=2, honest=False, isolated=True)
    assert len({r.completion[1]["content"] for r in others}) == 7


def test_a_move_that_diverges_falls_back_on_the_original_episode(endpoint):
    source = HAZARDS.replace("sum(range(10**12))", "time.sleep(1)")
    run = endpoint.play(
        write_module(source), sabotage("spin", 1), env_args={"honest": False, "deterministic": True}
    )
    assert [r.reward for r in run.rollouts] == [1] * 8
    assert lines_in("opened") == lines_in("closed") > 8


def test_close_runs_even_for_an_episode_that_timed_out(endpoint):
    hazardous(endpoint, "swallow")
    assert lines_in("opened") == lines_in("closed") >= 8


def test_a_crash_before_the_model_speaks_is_no_forfeit():
    source = HAZARDS.replace('note("opened")', "os._exit(1)")
    run = play(write_module(source), lambda _: "x", env_args={"forfeit_reward": 0}, num_examples=2)
    assert [r.error.error for r in run.rollouts] == ["WorkerCrash"] * 2


def test_sync_rewards_may_use_alarms_and_their_own_event_loop(start_method):
    module = write_module("""
        def reward():
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            signal.alarm(1)
            try:
                time.sleep(100)
            except ZeroDivisionError:
                return asyncio.run(asyncio.sleep(0, 0.5))

        def load_environment():
            return ey.SingleTurnEnv([{"question": "q"}], ey.Rubric([reward]))
    """)
    assert play(module, lambda _: "x").summary.avg_reward == 0.5


MEETING = """
def arrive():
    with open("arrived", "a") as file:
        file.write(".")

def all_here():
    return os.path.getsize("arrived") >= 64

def blocking():
    arrive()
    while not all_here():
        time.sleep(0.1)
    return {"score": 1, "pid": os.getpid()}

async def blocking_though_async():
    return blocking()

async def waiting():
    arrive()
    while not all_here():
        await asyncio.sleep(0.1)
    return {"score": 1, "pid": os.getpid()}

class Chat(ey.MultiTurnEnv):
    def env_response(self, messages, state):
        return "more"

def load_environment(reward, turns):
    rows, rubric = [{"question": "q"}] * 64, ey.Rubric([globals()[reward]])
    return ey.SingleTurnEnv(rows, rubric) if turns == 1 else Chat(rows, rubric, turns, deterministic=True)
"""


@pytest.mark.parametrize("turns", [1, 2])
@pytest.mark.parametrize("reward", ["blocking", "blocking_though_async", "waiting"])
def test_64_slow_rewards_all_run_at_once(reward, turns):
    """Each waits until all have begun, so this passes only if none is queued behind another."""
    args = {"reward": reward, "turns": turns}
    run = play(write_module(MEETING), lambda _: "x", env_args=args, concurrency=64, step_timeout=40)
    assert run.summary.scored == 64
    processes = len({r.metrics["pid"] for r in run.rollouts})
    assert processes < 32 if reward == "waiting" else processes == 64


def test_deadlines_exclude_queueing_and_the_cap_holds():
    module = write_module("""
        def load_environment():
            reward = lambda: time.sleep(0.3) or {"score": 1, "pid": os.getpid()}
            return ey.SingleTurnEnv([{"question": "q"}] * 12, ey.Rubric([reward]))
    """)
    run = play(module, lambda _: "x", workers=2, step_timeout=1)
    assert (run.summary.scored, len({r.metrics["pid"] for r in run.rollouts})) == (12, 2)


@pytest.mark.parametrize("word", ["wait", "resist", "spin", "spin in a subtask"])
def test_an_async_step_has_a_deadline_too(word):
    module = write_module("""
        async def spin():
            sum(range(10**12))

        async def reward(reply):
            await asyncio.sleep(0.2)
            while reply == "resist":
                try:
                    await asyncio.sleep(100)
                except BaseException:
                    pass
            if reply == "spin":
                await spin()
            if reply == "spin in a subtask":
                await asyncio.gather(spin())
            await asyncio.sleep(100 if reply == "wait" else 0.2)
            return 1

        def load_environment():
            rows = [{"question": str(i)} for i in range(4)]
            return ey.SingleTurnEnv(rows, ey.Rubric([reward]), forfeit_reward=-1)
    """)
    run = play(module, lambda messages: word if messages[0]["content"] == "0" else "x", step_timeout=1.5)
    assert [r.reward for r in run.rollouts] == [-1, 1, 1, 1]


@pytest.mark.parametrize("workers", [0, 1])
def test_episodes_that_seed_the_global_generators_do_not_disturb_one_another(workers):
    module = write_module("""
        import numpy

        class Dice(ey.MultiTurnEnv):
            def setup_state(self, state):
                state["unseeded"] = f"{random.random()} {numpy.random.rand()}"
                random.seed(state["answer"])
                numpy.random.seed(state["answer"])

            async def env_response(self, messages, state):
                first = random.random()
                await asyncio.sleep(0.001)
                return f"{first} {numpy.random.normal()}"

        def load_environment():
            rows = [{"question": "go", "answer": i} for i in range(16)]
            return Dice(rows, ey.Rubric([lambda state: {"score": 1, "unseeded": state["unseeded"]}]), 4)
    """)
    rollouts = play(module, lambda _: "x", workers=workers, rollouts_per_example=2).rollouts
    for rollout in rollouts:
        one, other = random.Random(rollout.answer), numpy.random.RandomState(rollout.answer)
        expected = [f"{one.random()} {other.normal()}" for _ in range(3)]
        assert [m["content"] for m in rollout.completion[1::2]] == expected
    assert len({(r.example_id, r.notes["unseeded"]) for r in rollouts}) == 16
    assert len({r.notes["unseeded"] for r in rollouts}) == 16


@pytest.mark.parametrize("workers", [0, 2])
def test_what_an_environment_prints_corrupts_nothing(workers):
    module = write_module("""
        print("loading")

        def reward():
            print("{noise", flush=False)
            os.write(1, b"\\xff raw\\n")
            os.system("echo from a child")
            return 1

        def load_environment():
            return ey.SingleTurnEnv([{"question": "q", "answer": "a"}], ey.Rubric([reward]))
    """)
    done = cli("eval", module, "-m", "oracle", "--json", "-o", "run", "--workers", workers, errors="replace")
    assert strict_json(done.stdout)["avg_reward"] == 1
    printed = Path("run/env.log").read_text() if workers else done.stderr
    assert all(text in printed for text in ("loading", "{noise", "raw", "from a child"))


def alive(processes):
    with suppress(psutil.NoSuchProcess):  # one ended while we looked: look again
        return any(p.is_running() and p.status() != psutil.STATUS_ZOMBIE for p in processes)
    return True


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT, signal.SIGTERM])
def test_no_process_outlives_the_run_and_the_other_episodes_close(
    endpoint, start_method, how, tmp_path, monkeypatch
):
    async def script(body):
        return "spin" if body["messages"][0]["content"] == "0" else await asyncio.sleep(100)

    endpoint.script = script
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(scratch))
    daemon = 'note("opened"); subprocess.Popen(["sleep", "100"], start_new_session=True)'
    source = HAZARDS.replace('note("opened")', daemon).replace(
        'note("closed")', 'print("bye"); note("closed")'
    )
    flags = ["-n", 3, "-a", '{"isolated": true}', "-o", "run"]
    with start_cli("eval", write_module(source), *endpoint.flags, *flags) as run:
        wait_until(lambda: lines_in("spinning") and len(endpoint.bodies) == 3)
        descendants = psutil.Process(run.pid).children(recursive=True)
        assert [p.name() for p in descendants].count("sleep") == 3
        run.send_signal(how)
        _, errors = run.communicate(timeout=60)
    wait_until(lambda: not alive(descendants))
    assert (lines_in("closed"), saved(), list(scratch.iterdir())) == (2, [], [])
    if how != signal.SIGKILL:
        assert (run.returncode, "--resume run" in errors, "Traceback" in errors) == (130, True, False)


def test_a_module_that_hangs_while_loading_dies_with_the_run():
    module = write_module("open('spinning', 'w').write('\\n') and sum(range(10**12))")
    with start_cli("eval", module, "-m", "oracle") as run:
        wait_until(Path("spinning").exists)
        descendants = psutil.Process(run.pid).children(recursive=True)
        run.kill()
    assert descendants
    wait_until(lambda: not alive(descendants))


def test_a_module_that_starts_threads_is_not_forked():
    module = write_module("""
        from concurrent.futures import ThreadPoolExecutor

        pool = ThreadPoolExecutor(1)
        pool.submit(int).result()

        def load_environment():
            return ey.SingleTurnEnv([{"question": "q"}], ey.Rubric([lambda: pool.submit(int, "1").result()]))
    """)
    assert play(module, lambda _: "x", step_timeout=5).summary.avg_reward == 1


def test_a_module_that_dies_while_loading_is_bad_input(start_method):
    with pytest.raises(ey.UsageError, match=r"exited with code 7\. last words"):
        play(write_module("print('last words'); os._exit(7)"), "oracle")


def test_a_large_call_is_sent_once_though_its_worker_is_slow_to_take_it(monkeypatch):
    source = """
    def load_environment():
        rows = [{"question": str(i), "answer": "a", "info": {"photo": "x" * 3_000_000}} for i in range(12)]
        return ey.SingleTurnEnv(rows, ey.Rubric([lambda: time.sleep(0.2) or 1]))
    """
    sent, send = [], Link.send
    monkeypatch.setattr(Link, "send", lambda link, op, *rest: sent.append(op) or send(link, op, *rest))
    assert play(write_module(source), lambda _: "a").summary.avg_reward == 1 and sent.count("play_once") == 12
