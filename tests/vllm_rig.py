"""The real vLLM, for the tests that ENVYARD_VLLM_PYTHON turns on. It names a Python that has vLLM.

By default vLLM reports usage and opens a socket to a public address. So it, and all that talks to it,
runs in a network namespace with only loopback, which ends with the test.
"""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from support import wait_until

PYTHON = os.environ.get("ENVYARD_VLLM_PYTHON")
MODEL, URL = "ibm-granite/granite-4.0-350m", "http://127.0.0.1:8000"
needs_vllm = pytest.mark.skipif(not PYTHON, reason="ENVYARD_VLLM_PYTHON names no Python that has vLLM")

_OFFLINE = dict.fromkeys(
    ("VLLM_NO_USAGE_STATS", "DO_NOT_TRACK", "HF_HUB_OFFLINE", "HF_HUB_DISABLE_TELEMETRY"), "1"
)
_ON_LOOPBACK = {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "no_proxy": "*"}
_ON_A_CPU = dict.fromkeys(("VLLM_CPU_KVCACHE_SPACE", "VLLM_CPU_CI_ENV", "TORCHDYNAMO_DISABLE"), "1")
_ON_A_CPU |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
_TAKES_WEIGHTS = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}


class Rig:
    def __init__(self, holder):
        self._enter = [
            "nsenter",
            "-t",
            str(holder),
            "--user",
            "--preserve-credentials",
            "--net",
            "--pid",
            "--mount",
            f"--wd={Path.cwd()}",
        ]
        self._env = os.environ | _OFFLINE | _ON_LOOPBACK | _ON_A_CPU | _TAKES_WEIGHTS

    def run(self, *command, env=None):
        return subprocess.run(
            [*self._enter, *map(str, command)], env=self._env | (env or {}), capture_output=True, text=True
        )

    def serve(self, model, *flags):
        log = Path("vllm.log")
        command = [PYTHON, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host", "127.0.0.1"]
        command += "--dtype float32 --enforce-eager --distributed-executor-backend uni".split()
        command += "--max-model-len 1024 --max-num-batched-tokens 256 --max-num-seqs 16".split()
        with log.open("w") as file:
            server = subprocess.Popen(
                [*self._enter, *command, *flags], env=self._env, stdout=file, stderr=file
            )
        wait_until(lambda: "startup complete" in log.read_text() or server.poll() is not None, 400)
        assert server.poll() is None, log.read_text()[-3000:]


@contextmanager
def confined(model=MODEL):
    snapshot_download(model, allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
    unshare = "unshare --map-root-user --net --pid --fork --mount-proc --kill-child".split()
    script = 'PATH="$PATH:/usr/sbin" ip link set lo up && echo ready && exec cat'
    with subprocess.Popen(
        [*unshare, "sh", "-c", script], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as outer:
        assert outer.stdout.readline() == b"ready\n"
        yield Rig(Path(f"/proc/{outer.pid}/task/{outer.pid}/children").read_text().split()[0])
