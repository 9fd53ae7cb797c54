import pytest
from support import COMMAND, saved, write_module
from vllm_rig import MODEL, URL, confined, needs_vllm

SECRET = """
def look_up(name: str) -> str:
    '''Give the locker number of a person.'''
    return "4817"

def load_environment():
    rows = [{"question": "What is the locker number of Ada? Use the tool.", "answer": "4817"}]
    return ey.ToolEnv(rows, ey.Rubric([lambda reply, answer: answer in reply]), [look_up], max_turns=3)
"""


@needs_vllm
@pytest.mark.slow
def test_a_tool_episode_earns_the_same_through_each_api_of_the_real_vllm():
    with confined() as rig:
        rig.serve(MODEL, "--enable-auto-tool-choice", "--tool-call-parser", "hermes")
        for api in ("chat", "responses", "anthropic"):
            flags = ["-m", MODEL, "-b", f"{URL}/v1", "--api", api, "-T", 0, "-t", 4000, "-o", api]
            done = rig.run(*COMMAND, "eval", write_module(SECRET), *flags)
            assert done.returncode == 0, done.stdout + done.stderr
            [rollout] = saved(api)
            assert [message["role"] for message in rollout["completion"]] == [
                "assistant",
                "tool",
                "assistant",
            ]
            assert (
                rollout["reward"] == 1
                and min(rollout["token_usage"][f"{way}_tokens"] for way in ("input", "output")) > 10
            )
