import asyncio
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from support import (
    COMMAND,
    DOUBLING,
    ROOT,
    cli,
    double,
    refusal,
    saved,
    start_cli,
    strict_json,
    wait_until,
    write_module,
)


def test_the_run_folder_and_the_json_have_the_contracts_keys(endpoint):
    endpoint.script = lambda body: refusal(500, "down") if double(body) == "0" else double(body)
    flags = ["-r", 2, "-s", "--retries", 0, "--json"]
    done = cli("eval", write_module(DOUBLING), "-m", "org/name:v1", "-b", endpoint.url, *flags)
    result = strict_json(done.stdout)
    folder = Path(result["run"])
    assert (done.returncode, folder.parent) == (1, Path("outputs/evals/custom--org--name--v1").absolute())
    assert [result[key] for key in ("rollouts", "scored", "errors", "avg_reward")] == [8, 6, 2, 1]
    assert (result["pass_at_k"], result["avg_metrics"], result["ci95"][1]) == (
        {"1": 1, "2": 1},
        {"lambda": 1},
        1,
    )
    metadata = strict_json((folder / "metadata.json").read_text())
    assert metadata.keys() >= {
        *(
            "format_version",
            "env_id",
            "env_args",
            "model",
            "base_url",
            "num_examples",
            "rollouts_per_example",
        ),
        *("sampling_args", "time", "avg_reward", "avg_metrics", "pass_at_k", "usage", "version_info"),
    }
    failed = saved(folder)[0]
    assert (failed["reward"], failed["error"].keys()) == (None, {"error", "message", "traceback"})
    assert failed.keys() >= {
        *(
            "example_id",
            "rollout_index",
            "task_id",
            "prompt",
            "completion",
            "answer",
            "info",
            "metrics",
            "notes",
        ),
        *("is_completed", "is_truncated", "stop_condition", "tool_defs", "token_usage", "timing", "turns"),
    }


def test_the_summary_has_every_figure_and_shows_the_models_text_as_text(endpoint):
    endpoint.script = lambda _: "\x1b[2J[bold]é"
    done = cli(
        "eval", write_module(DOUBLING), *endpoint.flags, "--no-save", env={"PYTHONIOENCODING": "ascii"}
    )
    for part in (
        "\\x1b[2J[bold]\\xe9",
        "95% interval",
        "pass@1",
        "lambda",
        "4/4",
        "truncated",
        "28 in, 12 out",
    ):
        assert part in done.stdout
    assert "4/4  reward 0.000  errors 0" in done.stderr
    assert ("\x1b" in done.stdout + done.stderr, Path("outputs").exists()) == (False, False)


def test_a_terminal_gets_a_live_bar():
    ours, theirs = pty.openpty()
    command = [*COMMAND, "eval", write_module(DOUBLING), "-m", "oracle"]
    subprocess.run(
        command, stderr=theirs, stdout=subprocess.DEVNULL, env={**os.environ, "TERM": "xterm"}, check=True
    )
    shown = os.read(ours, 1 << 16).decode()
    assert ("━" in shown, "4/4  reward 1.000  errors 0" in shown) == (True, True)


def test_dotenv_supplies_defaults_and_flags_win(endpoint):
    settings = f"OPENAI_MODEL=m\r\nOPENAI_BASE_URL={endpoint.url}\r\nOPENAI_API_KEY='k'\r\n"
    Path(".env").write_text(f"\ufeff{settings}NUM_EXAMPLES=2\r\nROLLOUTS_PER_EXAMPLE=3\r\n")
    assert strict_json(cli("eval", write_module(DOUBLING), "--json").stdout)["scored"] == 6
    assert (endpoint.bodies[0]["model"], endpoint.requests[0].headers["Authorization"]) == ("m", "Bearer k")
    assert strict_json(cli("eval", "custom.py", "-r", 1, "--json").stdout)["scored"] == 2
    shutil.copy(ROOT / ".env.example", ".env")
    assert strict_json(cli("eval", "custom.py", "-m", "oracle", "--json").stdout)["scored"] == 4


def test_a_local_modules_runs_are_saved_beside_it_and_it_is_listed():
    write_module('"""x"""' + DOUBLING, "environments/my_sums/my_sums")
    run = Path(strict_json(cli("eval", "my-sums", "-m", "oracle", "--json").stdout)["run"])
    assert run.parent == Path("environments/my_sums/outputs/evals/my-sums--oracle").absolute()
    listed = {module["name"]: module for module in strict_json(cli("list", "--json").stdout)["modules"]}
    assert (listed["my-sums"]["source"], listed["my-sums"]["arguments"]) == ("local", ["n=4"])
    assert "wordle  (bundled 0.1.0)" in cli("list").stdout


def test_a_person_can_play():
    module = write_module("""
        def add(a: int) -> int:
            return a + 40

        def load_environment():
            return ey.ToolEnv([{"question": "Sum?"}], ey.Rubric([lambda reply: reply == "it is\\n42"]), [add])
    """)
    done = cli("eval", module, "-m", "human", "--json", input='/add {"a": 2}\nit is\\\n42\n')
    assert strict_json(done.stdout)["avg_reward"] == 1
    assert ("user  Sum?" in done.stderr, "tool  42" in done.stderr) == (True, True)
    assert cli("eval", module, "-m", "human", input="").returncode == 2


@pytest.mark.parametrize(
    ("arguments", "told"),
    [
        (["wordel"], 'Did you mean "wordle"'),
        (["json"], 'no module "json"'),
        ([], "Name an environment"),
        (["missing.py"], "not a module's name, a folder or a .py file"),
        (
            ["broken.py"],
            "ZeroDivisionError: division by zero (",
        ),
        (["wordle", "-a", "{use_think: 1}"], "-a is not valid JSON"),
        (["wordle", "-S", "[1]"], "-S must be a JSON object"),
        (["wordle", "-a", '{"use_thnk": true}'], 'Did you mean "use_think"'),
        (["wordle", "-a", '{"use_think": "false"}'], "Expected `bool`"),
        (["qa"], 'needs the argument "path"'),
        (["wordle", "-m", "gpt-x"], "OPENAI_API_KEY is not set"),
        (["wordle", "-m", "x", "-b", "http://127.0.0.1:1", "-k", "NO_SUCH_KEY"], "NO_SUCH_KEY is not set"),
        (["wordle", "-m", "x", "-b", "localhost:1"], "not an address"),
        (["wordle", "-n", "0"], "num_examples must be"),
        (["wordle", "-r", "many"], "-r"),
        (["wordle", "--split", "trian"], 'Did you mean "train"'),
        (["wordle", "-o", "taken"], "not empty"),
        (["wordle", "-o", "taken/notes.txt/run"], "not a writable folder"),
        (["wordle", "-o", "/proc/run"], "Cannot write"),
        (["--resume", "taken"], "not a run folder"),
        (["wordle", "--frobnicate"], "--frobnicate"),
    ],
)
def test_bad_input_exits_2_with_one_paragraph_and_writes_nothing(arguments, told):
    write_module("1 / 0", "broken")
    Path("taken").mkdir()
    Path("taken/notes.txt").write_text("mine")
    before = set(Path().rglob("*"))
    done = cli("eval", *arguments, env={"OPENAI_MODEL": "oracle"})
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert told in done.stderr
    assert {path for path in Path().rglob("*") if "__pycache__" not in path.parts} == before


def test_a_used_run_folder_is_not_overwritten_and_a_wrong_metric_can_be_corrected():
    done = cli("eval", "wordle", "-m", "oracle", "-n", 2, "-o", "run", "--metric", "wonn")
    assert (done.returncode, 'Did you mean "won"' in done.stderr) == (2, True)
    before = saved()
    assert "already holds a run" in cli("eval", "wordle", "-m", "oracle", "-o", "run").stderr
    assert strict_json(cli("eval", "--resume", "run", "--metric", "won", "--json").stdout)["pass_at_k"] == {
        "1": 1
    }
    assert saved() == before


def test_sigterm_stops_a_background_job_although_that_ignores_sigint(endpoint):
    endpoint.script = lambda _: asyncio.sleep(600)
    with start_cli(
        "eval", "wordle", *endpoint.flags, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN)
    ) as job:
        wait_until(lambda: endpoint.bodies)
        job.terminate()
        assert job.wait(60) == 130 and "--resume" in job.stderr.read()
