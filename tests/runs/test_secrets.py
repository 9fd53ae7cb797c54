import json
import os
from pathlib import Path

import pytest
from support import cli, play, write_module

import envyard as ey

KEY = "Zq81xKf0pLm3Tt6vWy92"
TALKATIVE = """
def load_environment(**args):
    print(args, dict(os.environ))
    rows = [{"question": str(i), "answer": "a"} for i in range(2)]
    return ey.SingleTurnEnv(rows, ey.Rubric([lambda: "KEY" in str([args, os.environ])]))
""".replace('"KEY"', f'"{KEY[:9]}" "{KEY[9:]}"')


def on_disk():
    return "".join(file.read_text() for file in Path("run").iterdir())


@pytest.mark.parametrize(
    "args",
    [
        {"judges": [{"api_key": KEY}]},
        {"api_keys": [KEY]},
        {"token": KEY},
        {"openai_key": KEY},
        {"headers": {"Authorization": f"Bearer {KEY}"}},
        {"judge_base_url": f"https://me:{KEY}@judge.invalid/v1"},
        {"urls": [f"https://judge.invalid/v1?api-version=3&api-key={KEY}"]},
    ],
    ids=lambda args: str(args)[2:20],
)
def test_a_key_anywhere_in_the_arguments_stays_off_the_disk_and_can_be_given_again(args):
    play(write_module(TALKATIVE), "oracle", env_args=args, num_examples=1, save=True, output_dir="run")
    assert KEY not in on_disk()
    with pytest.raises(ey.UsageError, match="secret, which was not saved"):
        ey.evaluate(resume="run", num_examples=2)
    assert ey.evaluate(resume="run", num_examples=2, env_args=args).summary.avg_reward == 1
    assert KEY not in on_disk()


@pytest.mark.parametrize("variable", ["ENVYARD_TOKEN", "THE_JUDGES"])
def test_a_variable_that_holds_a_key_stays_out_of_the_log(variable):
    args = json.dumps({"judge_api_key_var": "THE_JUDGES"})
    cli("eval", write_module(TALKATIVE), "-m", "oracle", "-a", args, "-o", "run", env={variable: KEY})
    assert KEY not in on_disk() and f"<secret:{variable}>" in Path("run/env.log").read_text()


def test_what_is_only_named_like_a_key_is_kept(monkeypatch):
    monkeypatch.setenv("PWD", os.getcwd())
    args = {"answer_key": "final_answer", "eos_token": "<|endoftext|>", "ssh_key": os.getcwd()}
    play(write_module(TALKATIVE), "oracle", env_args=args, save=True, output_dir="run")
    stored = json.loads(Path("run/metadata.json").read_text())
    assert (stored["env_args"], stored["cwd"]) == (args, os.getcwd())
