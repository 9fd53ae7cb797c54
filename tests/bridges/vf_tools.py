"""The real `vf-eval` of each release, in a cached venv, aimed at loopback and nothing else."""

import json
import os
import subprocess
import sys
from pathlib import Path

import msgspec
from aiohttp import web

from envyard.modules.venvs import ensure_venv

RELEASES = ("0.1.14", "0.3.1", "0.4.0")


def python_of(release):
    return Path(ensure_venv("verifiers", [f"verifiers=={release}", f"msgspec=={msgspec.__version__}"]))


def offline(paths=()):
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(map(str, paths)),
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",  # for uv
        "PRIME_RUNS_MODE": "disabled",
        "HF_HUB_OFFLINE": "1",
        "NO_KEY": "none",
    }


def vf_eval(release, name, url, *flags, paths=(), args=None, tasks=3, rollouts=1, python=None):
    """Its rollouts in the order of their tasks, each with `reward`, `metrics` and `error`."""
    python, out = python or python_of(release), Path(f"vf-{os.urandom(4).hex()}").absolute()
    command = [python.with_name("vf-eval"), name, "-m", "scripted", "-n", tasks, "-r", rollouts, *flags]
    if release == "0.4.0":
        command += ["--no-push", "--no-rich", "--env.agent.runtime.type", "subprocess", "--output-dir", out]
        command += ["--client.base-url", url, "--client.api-key-var", "NO_KEY"]
        command += ["--env.taskset.args", json.dumps(args)] if args else []
    else:
        command += ["-b", url, "-k", "NO_KEY", "-s", "-o", out, "-a", json.dumps(args or {}), "-d"]
    done = subprocess.run(list(map(str, command)), env=offline(paths), capture_output=True, text=True)
    assert done.returncode == 0, (done.stdout + done.stderr)[-4000:]
    [file] = out.rglob("traces.jsonl" if release == "0.4.0" else "results.jsonl")
    rows = [json.loads(line) for line in file.read_bytes().splitlines()]
    return sorted(map(_from_episode, rows) if release == "0.4.0" else rows, key=lambda row: row["example_id"])


def _from_episode(episode):
    [trace] = episode["traces"]
    rewards = {name: reward for name, reward in trace["rewards"].items() if reward}
    return {
        "example_id": episode["task"]["data"]["idx"],
        "reward": sum(reward["score"] * reward["weight"] for reward in rewards.values()),
        "metrics": {name: reward["score"] for name, reward in rewards.items()} | trace["metrics"],
        "error": episode.get("errors") or trace.get("errors") or None,
    }


def in_full(model):
    """A script for the endpoint whose responses have every field that OpenAI's own client insists on."""

    def script(body):
        said = model(body)
        if isinstance(said, web.StreamResponse):
            return said
        message = {"role": "assistant", "content": said} if isinstance(said, str) else dict(said)
        choice = {"index": 0, "finish_reason": message.pop("finish_reason", "stop")}
        usage = {"prompt_tokens": 7, "completion_tokens": 3, "total_tokens": 10}
        rest = {"id": "1", "created": 0, "model": "scripted", "usage": usage}
        if not body.get("stream"):
            return web.json_response(
                rest | {"object": "chat.completion", "choices": [choice | {"message": message}]}
            )
        if "tool_calls" in message:
            message["tool_calls"] = [call | {"index": i} for i, call in enumerate(message["tool_calls"])]
        chunk = rest | {"object": "chat.completion.chunk", "choices": [choice | {"delta": message}]}
        return web.Response(
            text=f"data: {json.dumps(chunk)}\n\ndata: [DONE]\n\n", content_type="text/event-stream"
        )

    return script
