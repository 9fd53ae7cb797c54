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
def test_verls_own_worker_and_reward_manager_get_the_known_rewards():
    dataset("verl", name="rows.parquet")
    Path("loops.yaml").write_text("- name: envyard\n  _target_: envyard.bridges.verl.EnvyardAgentLoop\n")
    python = venv_with("verl==0.9.1", "torch==2.13.0", "cachetools", "uvicorn", "fastapi")
    episodes = [(case.row, case.replies, "envyard") for case in CASES]
    episodes += [(case.row, case.replies, "single_turn_agent") for case in CASES[:4]]
    episodes += [(0, ["long " * 300], "envyard"), (1, ["long " * 150], "envyard")]
    played = drive(python, "verl_worker.py", OVERRIDES, episodes)
    loop, (*graded, refused), (cut, full) = played[:8], played[8:12], played[12:]
    assert [each.get("reward_score", each) for each in loop] == REWARDS
    for case, each in zip(CASES, loop, strict=True):
        assert each["trained"] == "".join(f"{reply}<|im_end|>" for reply in case.replies)
        assert all(each["ids"][: len(prompt)] == prompt for prompt in each["prompts"])
        assert each["logprobs"] == [-0.5] and each["steps"] == [1, len(case.replies)]
        assert each["acc"] == (case.reward >= 1)
    assert [each.get("reward_score", each) for each in graded] == REWARDS[:3]
    assert "not single-turn" in refused["raised"]
    assert cut["reward_score"] == -0.5 and len(cut["ids"]) == len(cut["prompts"][0]) + 200
    assert full["reward_score"] == 1.125  # its observation did not fit, so it is scored as it stands
