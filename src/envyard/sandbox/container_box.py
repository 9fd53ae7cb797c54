"""A workspace in a container of podman's or Docker's, for machines on which bubblewrap cannot run."""

import os
import subprocess
import sys

from envyard.core.errors import UsageError
from envyard.core.system import in_background
from envyard.sandbox.box import CAPABILITIES, Box, Pipes
from envyard.sandbox.images import engine, in_engine
from envyard.sandbox.users import IDS, ROOTS_FIRST_ID

DEFAULT_IMAGE = f"python:{sys.version_info.major}.{sys.version_info.minor}"


class ContainerBox(Box):
    _shell: "subprocess.Popen[bytes] | None" = None

    async def start(self) -> None:
        settings, name = self.settings, f"envyard-{self.token[:16]}"
        if settings.network:
            raise UsageError(
                "A workspace with a network needs bubblewrap: a container's would reach the host."
            )
        image = await in_background(lambda: in_engine(settings.image or DEFAULT_IMAGE))
        self._name, self.variables, self.workdir = name, image.variables, image.workdir
        command = [engine(), "run", "--rm", "--interactive", "--name", name, "--hostname", "workspace"]
        command += ["--network=none", "--user=0", "--workdir=/", "--entrypoint=", "--log-driver=none"]
        command += [
            "--security-opt=no-new-privileges",
            "--cap-drop=ALL",
            *(f"--cap-add={c}" for c in CAPABILITIES),
        ]
        command += [f"--volume={path}:{path}:ro" for path in settings.visible]
        self.limits = {"time", "output"}
        if engine() == "podman":
            self.limits.add("processes")
            command += [
                "--http-proxy=false",
                *([] if os.geteuid() else [f"--uidmap=0:{ROOTS_FIRST_ID}:{IDS}"]),
            ]
        self._launch([*command, image.id])
        await self.do("true")

    async def start_shell(self, script: str) -> Pipes:
        self._end_shell()
        command, pipe = [engine(), "exec", "--interactive", self._name, "bash", "-c", script], subprocess.PIPE
        self._shell = shell = subprocess.Popen(
            command, stdin=pipe, stdout=pipe, stderr=pipe, start_new_session=True
        )
        assert shell.stdin and shell.stdout and shell.stderr
        return Pipes(shell.stdin.fileno(), shell.stdout.fileno(), shell.stderr.fileno())

    def _end_shell(self) -> None:
        if self._shell:
            with self._shell:
                self._shell.kill()
            self._shell = None

    def close(self) -> None:
        self._end_shell()
        if self._pipes:
            self._pipes.pop(0).close()  # the first process's input
            try:
                self.process.wait(10)
            except subprocess.TimeoutExpired:
                subprocess.run([engine(), "rm", "--force", self._name], capture_output=True)
                self.process.wait()
        self._close_pipes()
