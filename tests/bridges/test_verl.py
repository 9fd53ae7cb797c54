from pathlib import Path

import pytest
from bridges.parity import CASES, REWARDS, dataset, drive, venv_with
from support import SMALL_MODEL

OVERRIDES = [
    f"actor_rollout_ref.model.path={SMALL_MODEL}",
    "actor_rollout_ref.rollout.name=vllm",
    "actor_rollout_ref.rollout.agent.agent_loop_config_path=loops.yaml",
    "actor_rollout_ref.rollout.agent.default_agent_loop=envyard",
    "reward.custom_reward_function.path=pkg://envyard.bridges.verl",
    "data.train_files=rows.parquet",
    "data.max_prompt_length=400",
    "data.max_response_length=200",
]


@pytest.mark.slow
def test_verls_default_worker_gets_the_known_rewards_and_no_failure_counts_as_a_score():
    dataset("verl", name="rows.parquet")
    Path("loops.yaml").write_text("- name: envyard\n  _target_: envyard.bridges.verl.EnvyardAgentLoop\n")
    python = venv_with(
        "verl==0.9.1", "torch==2.13.0", "TransferQueue==0.1.11", "cachetools", "uvicorn", "fastapi"
    )
    graded, foreign = {"agent_name": "single_turn_agent"}, {"reward_model": {"ground_truth": "42"}}
    good, broken = (0, ["SECRET0"], {}), (0, ["raise"] * 3, {})
    steps = {str(i): ("train", [(case.row, case.replies, {})]) for i, case in enumerate(CASES)} | {
        "graded": ("train", [(case.row, case.replies, graded) for case in CASES[:3]]),
        "cut": ("train", [(0, ["long " * 300], {})]),
        "full": ("train", [(1, ["long " * 150], {})]),
        "failed": ("train", [broken, good, (0, ["raise"], graded)]),
        "validated": ("val", [good]),
        "failed validation": ("val", [good, broken]),
        "failed grading in validation": ("val", [good, (0, ["raise"], graded)]),
        "foreign row": ("train", [good, (0, [], foreign)]),
        "many turns": ("train", [good, (1, ["a"], graded)]),
    }
    played = drive(python, "verl_worker.py", OVERRIDES, steps)

    def scores(name):
        return [each["reward_score"] for each in played[name]]

    for i, case in enumerate(CASES):
        (each,) = played[str(i)]
        assert (each["reward_score"], each["acc"]) == (case.reward, case.reward >= 1)
        assert each["trained"] == "".join(f"{reply}<|im_end|>" for reply in case.replies)
        assert all(each["ids"][: len(prompt)] == prompt for prompt in each["prompts"])
        assert each["logprobs"] == [-0.5] and each["steps"] == [1, len(case.replies)]
    assert scores("graded") == REWARDS[:3]
    (cut,) = played["cut"]
    assert cut["reward_score"] == -0.5 and len(cut["ids"]) == len(cut["prompts"][0]) + 200
    assert scores("full") == [1.125]  # its observation did not fit, so it is scored as it stands
    assert scores("failed") == scores("validated") == [1]
    for name, words in {
        "failed validation": "failed during validation",
        "failed grading in validation": "failed during validation",
        "foreign row": "not made by `envyard dataset`",
        "many turns": "not single-turn",
    }.items():
        assert "stopped" in played[name] and words in played[name]["stopped"], name
    assert played["older"][0] == 1 and "KeyError" in played["older"][1]["stopped"]
