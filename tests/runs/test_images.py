"""Images, from the environment to the model and into the run's folder."""

import json
from pathlib import Path

import pytest
from support import calls, cli, in_turn, play, refusal, saved, write_module

import envyard as ey

SEEING = """
from PIL import Image

def look():
    return ["A square.", Image.new("RGB", (3, 2), "red")]

def load_environment():
    Image.new("RGB", (5, 4), "blue").save("blue.jpg")
    rows = [{"prompt": [{"role": "user", "content": [f"Task {n}", ey.image("blue.jpg")]}]} for n in range(3)]
    return ey.ToolEnv(rows, ey.Rubric([lambda reply: reply == "red"]), [look])
"""
LOOKING = in_turn(calls(("look", "{}")), "red")


def test_the_model_sees_them_and_a_run_stores_each_once(endpoint):
    def script(body):
        return refusal(500, "down") if len(endpoint.bodies) == 2 else LOOKING(body)

    endpoint.play(write_module(SEEING), script, save=True, output_dir="run", retries=0, concurrency=1)
    run = ey.evaluate(resume="run")
    assert (run.summary.scored, run.summary.avg_reward, len(endpoint.bodies)) == (3, 1, 7)
    prompt, _, result, picture = endpoint.bodies[-1]["messages"]
    assert prompt["content"] == [{"type": "text", "text": "Task 0"}, ey.image("blue.jpg")]
    assert result["content"] == "A square." and "data:image/png" in picture["content"][0]["image_url"]["url"]
    assert sorted(file.suffix for file in Path("run/images").iterdir()) == [".jpeg", ".png"]
    assert "base64" not in json.dumps(saved()) and run.rollouts[0].prompt == [prompt]
    assert "diverged" not in cli("rescore", "run", "--output-dir", "again").stdout
    assert [row["reward"] for row in saved("again")] == [1, 1, 1]
    assert cli("export", "run", "-o", "sft.jsonl").returncode == 0
    assert ey.image("blue.jpg")["image_url"]["url"] in Path("sft.jsonl").read_text()


def test_what_cannot_show_one_refuses():
    with pytest.raises(ey.UsageError, match="The terminal takes only text"):
        play(write_module(SEEING), "human")
    done = cli("dataset", write_module(SEEING), "--trainer", "verl", "-o", "rows.jsonl")
    assert done.returncode == 2 and "takes only text" in done.stderr


def test_another_kind_of_file_is_refused():
    Path("a.svg").write_text("<svg/>")
    with pytest.raises(ey.UsageError, match=r"a\.svg is not a PNG"):
        ey.image("a.svg")
