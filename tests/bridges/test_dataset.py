import json
import os
from pathlib import Path

import pytest
from bridges.parity import DRIVERS, GAMES, dataset, kind
from support import cli

import envyard as ey
from envyard.bridges.shared.text_episode import grade, start, without_end_token
from envyard.bridges.shared.tickets import Ticket, close_all
from envyard.rollout.blocking import wait_for


@pytest.fixture(autouse=True)
def _closed_afterwards():
    yield
    close_all()


def reward(ticket, reply):
    return wait_for(grade(Ticket.read(ticket), reply))[0].reward


def test_rows_are_a_splits_first_tasks_at_a_level():
    rows = dataset("verl", GAMES, *kind("levels"), "--split", "eval", "--difficulty", 3, "-n", 40)
    tasks = [ey.load(GAMES, kind="levels").task("eval", index, 3) for index in range(40)]
    assert [(row["prompt"], row["extra_info"]["task_id"]) for row in rows] == [
        (t.prompt, t.id) for t in tasks
    ]


def test_a_row_holds_the_first_observation_of_a_module_that_only_gives_it_on_reset():
    Path("late.py").write_text(
        "import envyard as ey\n"
        "class Game:\n"
        "    def reset(self, seed=None, **options): return f'Room {seed}', {}\n"
        "    def step(self, action): return '', 1, True, False, {}\n"
        "def load_environment(): return ey.GymEnv(Game)\n"
    )
    (row,) = dataset("open-instruct", "late.py", "-n", 1)
    ticket = Ticket.read(row["env_config"]["env_configs"][0]["ticket"])
    assert row["messages"][-1]["content"].startswith("Room ") and row["messages"] != ticket.task.prompt
    assert wait_for(start(ticket))[1] == row["messages"]


def test_a_ticket_keeps_what_json_would_change_and_no_key(monkeypatch):
    key = "sk-0123456789abcdef"
    (row,) = dataset("skyrl", GAMES, "-a", json.dumps({"kind": "odd", "api_key": key}))
    assert key not in row["ticket"] and Ticket.read(row["ticket"]).task.info == {1: (2, float("inf"))}
    with pytest.raises(ey.UsageError, match="Set API_KEY"):
        reward(row["ticket"], "")
    monkeypatch.setenv("API_KEY", key)
    assert reward(row["ticket"], "") == 2 + len(key)


def test_a_ticket_plays_from_another_folder_and_names_a_missing_module():
    Path("moved.py").write_text(Path(GAMES).read_text())
    (row,) = dataset("skyrl", "moved.py", "-n", 1)
    os.mkdir("elsewhere")
    os.chdir("elsewhere")
    assert reward(row["ticket"], "SECRET0") == 1
    close_all()
    os.unlink("../moved.py")
    with pytest.raises(ey.UsageError, match=r"moved\.py, is not on this machine"):
        reward(row["ticket"], "SECRET0")


def test_a_ticket_of_format_1_is_read_and_others_are_refused():
    text = (DRIVERS.parent / "ticket_1.json").read_text()
    assert wait_for(start(Ticket.read(text)))[1][0]["content"].startswith("You are playing Wordle")
    with pytest.raises(ey.UsageError, match="format version 2"):
        Ticket.read(text.replace('"format_version":1', '"format_version":2'))
    for other in (None, "42", "[]", '{"format_version": 1, "task": "00"}'):
        with pytest.raises(ey.UsageError, match="not made by `envyard dataset`"):
            Ticket.read(other)


@pytest.mark.parametrize(
    ("trainer", "setting"), [("skyrl", "trainer.max_prompt_length"), ("verl", "data.max_prompt_length")]
)
def test_prompts_over_the_trainers_default_limit_are_counted_and_the_setting_named(trainer, setting):
    Path("long.py").write_text(
        "import envyard as ey\n"
        "ROWS = [{'question': text} for text in ('word ' * 300, 'word ' * 600, '7' * 1100)]\n"
        "def load_environment(): return ey.SingleTurnEnv(ROWS, ey.Rubric([lambda reply: 0]))\n"
    )
    said = cli("dataset", "long.py", "--trainer", trainer, "-o", "all.jsonl").stderr
    assert "2 of 3 prompts" in said and f"{setting}=1536" in said
    short = cli("dataset", "long.py", "--trainer", trainer, "-o", "short.jsonl", "-n", 1)
    assert (short.returncode, short.stderr) == (0, "")


def test_only_a_closing_end_token_is_dropped():
    texts = ["4<|im_end|>", "4</s>", "<s>3</s>", "<|im_end|>4", "<answer>4</answer>"]
    assert [*map(without_end_token, texts)] == ["4", "4", *texts[2:]]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--trainer", "vrel", "-o", "new.jsonl"), 'Did you mean "verl"'),
        (("--trainer", "verl", "-o", "new.csv"), ".jsonl or .parquet"),
        (("--trainer", "verl", "-o", "old.jsonl"), "exists"),
        (("--trainer", "verl", "-o", "new.jsonl", "--split", "test"), 'no split "test"'),
        (("--trainer", "verl", "-o", "new.jsonl", *kind("group")), "games has group rewards"),
        (("--trainer", "verl", "-o", "new.jsonl", *kind("levels"), "-n", -1), "endless"),
    ],
)
def test_bad_input_is_refused_and_nothing_is_written(flags, words):
    Path("old.jsonl").write_text("old")
    done = cli("dataset", GAMES, *flags)
    assert done.returncode == 2 and words in done.stderr and "Traceback" not in done.stderr
    assert not list(Path().glob("new.*")) and Path("old.jsonl").read_text() == "old"
