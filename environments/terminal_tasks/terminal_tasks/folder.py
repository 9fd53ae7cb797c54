"""A task's folder, as Harbor lays it out, and the workspace that it asks for."""

import asyncio
import base64
import hashlib
import math
import os
import re
import shlex
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import envyard as ey

VARIABLE = re.compile(r"\$\{(\w+)(?::-(.*?))?\}")


class Options(NamedTuple):
    network: bool
    visible: list[str]
    pass_env: list[str]


def cache() -> Path:
    usual = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "envyard"
    return Path(os.environ.get("ENVYARD_CACHE") or usual).absolute() / "terminal-tasks-1"


def find_tasks(path: Path) -> dict[str, list[Path]]:
    """By split. Unless the folder has `train` and `eval`, each split is all of it."""

    def under(folder: Path) -> Iterator[Path]:
        if any((folder / name).is_file() for name in ("task.toml", "instruction.md")):
            yield folder
        elif folder.is_dir():
            yield from (task for each in sorted(folder.iterdir()) for task in under(each))

    splits = {split: list(under(path / split)) for split in ("train", "eval")}
    if not all(splits.values()) or (path / "task.toml").exists():
        splits = {split: list(under(path)) for split in splits}
    if not splits["eval"]:
        raise ey.UsageError(
            f"{path.absolute()} holds no task. One is a folder with instruction.md and task.toml."
        )
    return splits


class TaskFolder:
    """One that cannot be run still loads. `start` then says why, so that the others can be played."""

    def __init__(self, folder: Path, options: Options) -> None:
        self.folder, self.name, self.options = folder.absolute(), folder.absolute().name, options
        self.digest, self.instruction, self._fault = digest_of(folder), f"The task {self.name}.", ""
        self._config: dict[str, Any] = {}
        try:
            text = (folder / "instruction.md").read_text("utf-8-sig")
            self.instruction = (
                re.sub(r"\A(\s*(<!--|#).*canary.*\n)+", "", text, flags=re.IGNORECASE).strip() or text
            )
            self._config = tomllib.loads((folder / "task.toml").read_text("utf-8-sig"))
            self._read()
        except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
            self._fault = f"cannot be read: {error}"
        if needs := ", ".join(self._unmet() if not self._fault or self._config.get("steps") else ()):
            self._fault = f"needs what cannot be given here: {needs}"

    def _read(self) -> None:
        environment, agent, verifier = (self._table(name) for name in ("environment", "agent", "verifier"))
        self.agent_seconds = float(agent.get("timeout_sec") or math.inf)
        self.test_seconds = float(verifier.get("timeout_sec") or 600)
        listed = self._config.get("artifacts", ())
        self.artifacts = [each if isinstance(each, str) else each["source"] for each in listed]
        self._sizes: dict[str, Any] = {
            ours: size
            for ours, theirs in (("memory_mb", "memory"), ("disk_mb", "storage"))
            if (size := environment.get(f"{theirs}_mb") or megabytes(environment.get(theirs)))
        }
        self.variables = {name: self._variables(name) for name in ("environment", "verifier", "solution")}

    def _table(self, name: str) -> dict[str, Any]:
        return dict(self._config.get(name) or {})

    def _unmet(self) -> Iterator[str]:
        environment, agent, verifier = (self._table(name) for name in ("environment", "agent", "verifier"))
        has_allowlist = any(
            each.get("network_mode") == "allowlist" for each in (environment, agent, verifier)
        )
        needs = {
            "several steps": self._config.get("steps"),
            "compose": any(self.folder.glob("environment/*compose.y*ml")),
            "GPUs": environment.get("gpus") or environment.get("tpu"),
            "Windows": environment.get("os", "linux") != "linux",
            "MCP servers": environment.get("mcp_servers"),
            "a user other than root": any(
                each.get("user") not in (None, 0, "0", "root") for each in (agent, verifier)
            ),
            "an image for its verifier": verifier.get("environment")
            or (self.folder / "tests/Dockerfile").exists(),
            "collect hooks": verifier.get("collect"),
            "a network allowlist": has_allowlist and self.options.network,
            "a tests/test.sh": not (self._config.get("steps") or (self.folder / "tests/test.sh").is_file()),
        }
        return (name for name, is_needed in needs.items() if is_needed)

    def _variables(self, table: str) -> dict[str, str]:
        def value(found: re.Match[str]) -> str:
            name, default = found.groups()
            if name in self.options.pass_env and name in os.environ:
                return os.environ[name]
            if default is None:
                raise ValueError(f"it asks for your variable {name}. Set that, and list it in pass_env")
            return str(default)

        return {
            name: VARIABLE.sub(value, str(text)) for name, text in self._table(table).get("env", {}).items()
        }

    def error(self, what: str) -> ey.InfraError:
        return ey.InfraError(f'The task "{self.name}" {what}')

    def check(self) -> None:
        if self._fault:
            raise self.error(f"{self._fault}.")

    async def start(self) -> ey.Workspace:
        """A workspace as the agent is to find it."""
        environment, own = self._table("environment"), self.folder / "environment"
        image = own if (own / "Dockerfile").is_file() else environment.get("docker_image")
        tables = (environment, self._table("agent"), self._table("verifier"))
        is_cut_off = environment.get("allow_internet") is False or any(
            t.get("network_mode") == "no-network" for t in tables
        )
        box = ey.Workspace(
            own if own.is_dir() and not image else None,
            image=image,
            workdir=environment.get("workdir"),
            env=self.variables["environment"],
            visible=self.options.visible,
            network=self.options.network and not is_cut_off,
            max_output=16_000,
            **self._sizes,
        )
        try:
            await box.start()
            await box.run("mkdir -p /logs/agent /logs/artifacts /logs/verifier")
            if healthcheck := environment.get("healthcheck"):
                await self._wait_until_healthy(box, healthcheck)
        except BaseException as error:
            await box.close()
            if isinstance(error, ey.UsageError):
                raise self.error(f"has no workspace: {error}") from None
            raise
        return box

    async def _wait_until_healthy(self, box: ey.Workspace, check: dict[str, Any]) -> None:
        for _ in range(check.get("retries", 3) + math.ceil(check.get("start_period_sec", 0) / 5)):
            done = await box.run(
                f"bash -c {shlex.quote(check['command'])}", timeout=check.get("timeout_sec", 30)
            )
            if not done.exit_code:
                return
            await asyncio.sleep(check.get("interval_sec", 5))
        raise self.error(f"fails its healthcheck: {done.stderr[-300:]}")

    def solving(self) -> str | None:
        """One command that writes the solution, runs it and removes it."""
        solution = self.folder / "solution"
        if not (solution / "solve.sh").is_file():
            return None
        lines = []
        for file in sorted(path for path in solution.rglob("*") if path.is_file()):
            target, content = Path("/solution", file.relative_to(solution)), file.read_bytes()
            is_text = content.isascii() and b"\0" not in content
            source = (
                f"printf %s {shlex.quote(content.decode())}"
                if is_text
                else f"base64 -d <<< {base64.b64encode(content).decode()}"
            )
            lines.append(f"mkdir -p {shlex.quote(str(target.parent))}; {source} > {shlex.quote(str(target))}")
        run = script("/solution/solve.sh", self.variables["solution"])
        return "\n".join([*lines, f"chmod -R +x /solution; {run}; rm -rf /solution"])


def script(path: str, variables: dict[str, str]) -> str:
    exports = "".join(f"export {shlex.quote(f'{name}={value}')}; " for name, value in variables.items())
    return f"({exports}chmod +x {path}; {path})"


def megabytes(size: str | None) -> int | None:
    """Of a size such as "2G", as older tasks have."""
    return int(float(size[:-1]) * {"G": 1024, "M": 1, "K": 1 / 1024}[size[-1].upper()]) if size else None


def digest_of(folder: Path) -> str:
    running = hashlib.sha256()
    for file in sorted(
        path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts
    ):
        content = file.read_bytes()
        running.update(repr((file.relative_to(folder).parts, len(content))).encode() + content)
    return running.hexdigest()[:24]
