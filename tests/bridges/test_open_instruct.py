"""open-instruct does not install without a GPU, so these stand-ins have what the bridge uses of it."""

import asyncio
import importlib
import runpy
import sys
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from bridges.parity import CASES, dataset
from support import lines_in, wait_until

from envyard.bridges.shared.tickets import close_all

BRIDGE = "envyard.bridges.open_instruct"


@dataclass
class StepResult:
    result: str = ""
    reward: float = 0.0
    done: bool = False
    metadata: dict = field(default_factory=dict)


@pytest.fixture
def registry(monkeypatch):
    parts = SimpleNamespace(
        TextRLEnvironment=object, BaseEnvConfig=object, StepResult=StepResult, State=dict, TOOL_REGISTRY={}
    )
    names = ["open_instruct.environments.base", "open_instruct.environments.tools.tools"]
    for name in [*names, "openenv.core.env_server.types"]:
        monkeypatch.setitem(sys.modules, name, parts)
    yield parts.TOOL_REGISTRY
    del sys.modules[BRIDGE]
    close_all()


def test_one_actor_plays_row_after_row_for_the_known_rewards(registry, caplog):
    importlib.import_module(BRIDGE).register()
    rows = dataset("open-instruct")
    env = registry["envyard"].tool_class(call_name="envyard")

    def play(row, replies, **changes):
        (config,) = row["env_config"]["env_configs"]
        assert config["env_name"] == env.config_name
        opening = asyncio.run(env._reset(**config | changes))
        assert opening.result.endswith(row["messages"][-1]["content"])
        return [asyncio.run(env.text_step(f"{reply}<|im_end|>")) for reply in replies]

    for case in CASES:
        steps = [(step.reward, step.done) for step in play(rows[case.row], case.replies)]
        assert steps == [(0, False)] * (len(steps) - 1) + [(case.reward, True)]
        assert env.get_metrics()["scored"] == 1 and env.state()["step_count"] == len(steps)

    closed = lines_in("closed")
    assert play(rows[1], ["a"])[0].result == "You said a."
    assert env.get_metrics() == {"scored": 0, "failed": 0} and "opens otherwise" not in caplog.text
    (broken,) = play(rows[0], ["raise"], opening="stale")
    assert broken.done and "KeyError" in broken.metadata["error"] and not broken.result
    assert env.get_metrics() == {"scored": 0, "failed": 1} and "opens otherwise" in caplog.text
    wait_until(lambda: lines_in("closed") == closed + 1)  # the episode that was left unfinished


def test_running_the_module_starts_grpo_fast_with_an_importable_class(registry, tmp_path, monkeypatch):
    (tmp_path / "open_instruct").mkdir()
    (tmp_path / "open_instruct" / "grpo_fast.py").write_text("raise SystemExit(__name__)")
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(SystemExit, match="__main__"):
        runpy.run_module(BRIDGE, run_name="__main__")
    del sys.modules["open_instruct"]
    assert registry["envyard"].tool_class.__module__ == BRIDGE
