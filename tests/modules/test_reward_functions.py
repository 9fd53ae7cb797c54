"""`FILE.py:FUNCTION`: rewards written for TRL or verl, with rows in that trainer's layout."""

import json
from pathlib import Path

import pytest
from support import cli, strict_json

import envyard as ey

REWARDS = """
import asyncio

def accuracy(completions, solution, **kwargs):
    assert {"prompts", "completion_ids", "trainer_state", "log_extra", "log_metric", "level"} <= kwargs.keys()
    return [float(c[0]["content"].split("#### ")[-1] == s) for c, s in zip(completions, solution)]

async def thinks(completions, **kwargs):
    await asyncio.sleep(0)
    return [float(c[0]["content"].startswith("<think>")) for c in completions]

def sometimes(completions, level, **kwargs):
    return [each and 0.25 for each in level]

def plain(prompts, completions):
    return [len(p) + len(c) for p, c in zip(prompts, completions)]

def shortest(completions, **kwargs):
    lengths = [len(c[0]["content"]) for c in completions]
    return [float(n == min(lengths)) for n in lengths]

def tokens(completion_ids, **kwargs):
    return [len(ids) for ids in completion_ids]

def scheduled(completions, trainer_state, **kwargs):
    return [trainer_state.global_step] * len(completions)

def compute_score(data_source, solution_str, ground_truth, extra_info=None, bonus=0):
    right = solution_str.split("#### ")[-1] == ground_truth.pop("sum")
    return {"score": right + bonus, "acc": right, "pred": data_source, "index": extra_info["index"]}

def inner(model_output, ground_truth):
    return model_output.endswith(ground_truth["sum"]), "details"

def batched(data_sources, solution_strs, ground_truths, extra_infos):
    return [s.endswith(t["sum"]) for s, t in zip(solution_strs, ground_truths)]

def needy(completions, missing):
    pass
"""


@pytest.fixture(autouse=True)
def files():
    Path("rewards.py").write_text(REWARDS)
    prompts = [
        [{"role": "user", "content": f"{i} + {i + 300}? Give an integer after ####."}] for i in range(12)
    ]
    trl = [
        {"prompt": p, "solution": str(2 * i + 300)} | ({"level": 1} if i else {})
        for i, p in enumerate(prompts)
    ]
    verl = [
        {"prompt": p, "data_source": "sums", "extra_info": {"index": i}}
        | {"reward_model": {"style": "rule", "ground_truth": {"sum": str(2 * i + 300)}}}
        for i, p in enumerate(prompts)
    ]
    for name, rows in {"trl": trl, "verl": verl, "text": [{"prompt": "abc", "id": 1}]}.items():
        Path(f"{name}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def play(functions, path, say="#### 300", count=2, group=1, **args):
    model = say if callable(say) else lambda messages: say
    options = {"num_examples": count, "rollouts_per_example": group, "save": False, "progress": False}
    return ey.evaluate(f"rewards.py:{functions}", model, env_args={"path": path, **args}, **options).rollouts


@pytest.mark.parametrize(
    ("functions", "path", "args", "rewards"),
    [
        ("accuracy", "trl.jsonl", {}, [1, 0]),
        ("accuracy,sometimes", "trl.jsonl", {"weights": [2, 4]}, [2, 1]),
        ("sometimes", "trl.jsonl", {}, [None, 0.25]),
        ("scheduled", "trl.jsonl", {"trainer_state": {"global_step": 7}}, [7, 7]),
        ("plain", "text.jsonl", {}, [11]),
        ("compute_score", "verl.jsonl", {"kwargs": {"bonus": 2}}, [3, 2]),
        ("inner", "verl.jsonl", {}, [1, 0]),
        ("batched", "verl.jsonl", {}, [1, 0]),
    ],
)
def test_a_function_is_called_as_its_trainer_calls_it(functions, path, args, rewards):
    assert [rollout.reward for rollout in play(functions, path, **args)] == rewards


def test_parquet_rows_keep_their_nesting_and_a_dicts_other_values_are_kept():
    arrow, parquet = pytest.importorskip("pyarrow.json"), pytest.importorskip("pyarrow.parquet")
    parquet.write_table(arrow.read_json("verl.jsonl"), "train.parquet")
    first, second = play("compute_score", "train.parquet", count=1, group=2)
    assert (first.reward, second.reward, first.tags["task"]) == (1, 1, "sums")
    assert (first.metrics["acc"], first.notes["pred"]) == (1, "sums")


def test_the_function_sees_reasoning_that_a_server_set_apart_and_the_number_of_tokens():
    class Reasoner:
        async def act(self, request):
            return ey.Reply(
                {"role": "assistant", "content": "4", "reasoning_content": "Hm."}, usage=ey.Usage(1, 9)
            )

    run = ey.evaluate("rewards.py:thinks,tokens", Reasoner(), env_args={"path": "trl.jsonl"}, save=False)
    assert (run.summary.avg_metrics["thinks"], run.summary.avg_metrics["tokens"]) == (1, 9)


def test_a_function_that_compares_replies_gets_its_whole_group():
    replies = iter(["a", "bb", "ccc"])
    rollouts = play("shortest", "trl.jsonl", lambda messages: next(replies), count=1, group=3)
    assert {each.completion[0]["content"]: each.reward for each in rollouts} == {"a": 1, "bb": 0, "ccc": 0}
    assert not ey.load("rewards.py:accuracy", path="trl.jsonl").has_group_rewards


@pytest.mark.parametrize(
    ("functions", "args", "told"),
    [
        ("acuracy", {}, 'Did you mean "accuracy"'),
        ("needy", {}, 'needs "missing", which is no column'),
        ("compute_score", {}, "written for verl"),
        ("scheduled", {}, "trainer_state.global_step"),
        ("accuracy", {"weights": [1, 2]}, "list of 1 numbers"),
        ("accuracy", {"wieghts": [1]}, "weights"),
    ],
)
def test_what_cannot_be_called_is_refused_by_name(functions, args, told):
    with pytest.raises(ey.UsageError, match=told):
        play(functions, "trl.jsonl", **args)


def test_the_answer_is_the_column_that_the_function_names():
    assert play("accuracy", "trl.jsonl")[0].answer == "300"
    assert play("sometimes", "text.jsonl", kwargs={"level": [1]})[0].answer is None
    Path("odd.jsonl").write_text('{"prompt": "a", "note": "b", "level": 4}')
    assert play("sometimes", "odd.jsonl")[0].answer == 4


def test_a_row_without_a_prompt_is_refused_by_its_number():
    Path("gap.jsonl").write_text('{"prompt": "a", "id": 1}\n{"id": 2}')
    with pytest.raises(ey.UsageError, match=r'gap\.jsonl, row 2: the "prompt" is empty'):
        play("plain", "gap.jsonl")


def test_rows_whose_images_would_not_be_shown_are_refused():
    Path("seen.jsonl").write_text('{"prompt": "What is this?", "image": "a.png"}')
    with pytest.raises(ey.UsageError, match='has "image"'):
        play("plain", "seen.jsonl")


def test_it_is_checked_resumed_rescored_and_mixed_like_any_module(endpoint):
    args = ("-a", '{"path": "trl.jsonl"}')
    assert cli("check", "rewards.py:accuracy", *args).returncode == 0
    assert "rewards.py:FUNCTION" in cli("check", "rewards.py").stderr
    endpoint.script = lambda body: "#### 300"
    assert cli("eval", "rewards.py:accuracy", *args, *endpoint.flags, "-n", 1, "-o", "run").returncode == 0
    assert cli("eval", "--resume", "run", "-n", 2).returncode == 0
    assert cli("rescore", "run", "-a", '{"weights": [3]}', "-o", "again").returncode == 0
    assert strict_json(Path("again/metadata.json").read_text())["avg_reward"] == 1.5
    Path("sub").mkdir()
    Path("sub/mix.toml").write_text('[[env]]\nname = "../rewards.py:inner"\nargs = {path = "verl.jsonl"}')
    assert (
        ey.evaluate("sub/mix.toml", lambda messages: "300", num_examples=2, save=False).summary.avg_reward
        == 0.5
    )
