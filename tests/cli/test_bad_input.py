"""Input that is too large or of the wrong shape gets a result or a short refusal, never a traceback."""

import asyncio
import json
import resource
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
from support import DOUBLING, cli, saved, write_module


def capped():
    """A cap on CPU time, unlike one on wall time, holds on a busy machine too."""
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    resource.setrlimit(resource.RLIMIT_DATA, (1500 * 2**20,) * 2)


def refused(*args):
    done = cli(*args, preexec_fn=capped)
    assert (done.returncode, "Traceback" in done.stderr, len(done.stderr) < 2000) == (2, False, True), done
    return done.stderr


@pytest.mark.parametrize(
    ("flags", "said"),
    [
        (["-r", 10**9], "at most"),
        (["-S", '{"extra_body": "x"}'], "extra_body"),
        (["-a", '{"n": ' + "9" * 5000 + "}"], "digits"),
        (["-a", '{"n": ' + "[" * 5000 + "]" * 5000 + "}"], "depth"),
    ],
    ids=["rollouts", "extra_body", "digits", "depth"],
)
def test_flags(flags, said):
    assert said in refused("eval", write_module(DOUBLING), "-m", "oracle", *flags)


@pytest.mark.parametrize("value", ["9" * 5000, "[" * 5000 + "]" * 5000], ids=["digits", "depth"])
@pytest.mark.parametrize("form", ['env = "wordle"\nseed = %s', '{"env": "wordle", "seed": %s}'])
def test_configs(form, value):
    name = "config.json" if form[0] == "{" else "config.toml"
    Path(name).write_text(form % value)
    assert name in refused("run", name)


def bomb(name):
    questions = pyarrow.DictionaryArray.from_arrays([0] * 400, ["x" * 2_000_000])
    table = pyarrow.table({"question": questions, "answer": ["1"] * 400})
    pyarrow.parquet.write_table(table, name, compression="zstd", store_schema=False)


FILES = {
    "bomb.parquet": bomb,
    "marks.jsonl": lambda name: Path(name).write_text(
        json.dumps({"question": "e" + "\u0301\u0323" * 100_000, "answer": "1"})
    ),
    "wide.csv": lambda name: Path(name).write_text(
        ",".join(["question", "answer", *(f"c{i}" for i in range(20_000))]) + "\nq,1" * 50_000
    ),
    "keys.jsonl": lambda name: Path(name).write_text(
        json.dumps({"question": "q", "answer": "1"} | {f"k{i}": 0 for i in range(300_000)})
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_task_files(name):
    FILES[name](name)
    assert name in refused("eval", "qa", "-m", "oracle", "-a", json.dumps({"path": name}))


def test_too_few_open_files_are_not_laid_at_the_endpoints_door(endpoint):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))

    flags = [*endpoint.flags, "-a", '{"n": 300}', "-c", 300, "--json"]
    endpoint.script = lambda _: asyncio.sleep(0.3, "x")
    done = cli("eval", write_module(DOUBLING), *flags, preexec_fn=few_files)
    assert json.loads(done.stdout)["scored"] == 300 and "ulimit -n" in done.stderr


def test_a_saved_message_with_no_role_is_left_out_and_told_of():
    cli("eval", write_module(DOUBLING), "-m", "oracle", "-o", "run")
    rows = saved()
    del rows[0]["completion"][0]["role"]
    Path("run/results.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    for command in (["export", "run", "-o", "out.jsonl"], ["rescore", "run"], ["compare", "run", "run"]):
        done = cli(*command)
        assert "Traceback" not in done.stderr and "left out" in done.stderr, done
    assert cli("report", "run", "-o", "report.html").returncode == 0


def test_the_largest_rewards_are_summed_up_compared_and_reported():
    module = write_module("""
        def load_environment(sign):
            rows = [{"question": str(i), "answer": i} for i in range(4)]
            return ey.SingleTurnEnv(rows, ey.Rubric([lambda answer: sign * (1e308 if answer else -1e308)]))
    """)
    for name, sign in (("up", 1), ("down", -1)):
        done = cli("eval", module, "-m", "oracle", "-r", 2, "-a", f'{{"sign": {sign}}}', "-o", name, "--json")
        assert json.loads(done.stdout)["avg_reward"] == pytest.approx(sign * 5e307)
    assert json.loads(cli("compare", "up", "down", "--json").stdout)["diff"] == pytest.approx(-1e308)
    assert cli("report", "up", "down", "-o", "report.html").returncode == 0
