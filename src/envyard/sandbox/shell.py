"""A workspace's lasting shell: an interactive bash, whose prompt is the mark that ends a command's output."""

import os
from contextlib import suppress
from typing import NamedTuple

from envyard.core.errors import InfraError
from envyard.sandbox.box import Box, quote
from envyard.sandbox.processes import FairClock
from envyard.sandbox.streams import Stream, exchange

TIMED_OUT = 124  # the exit code that `timeout` gives
_POLL = 0.1  # seconds
_GRACE = 1.0  # seconds for a shell to come back, once its command has been killed
_STATE, _INPUT = "/dev/shm/.envyard-shell", "/dev/shm/.envyard-input"

# What the shell itself says goes nowhere. Commands get descriptors 188 and 189.
_START = """ulimit -c 0 -d {kilobytes} -u {processes} -f {disk}; echo 1000 > /proc/self/oom_score_adj
cd {workdir}; exec 188>&1 189>&2 &>/dev/null
exec env -i {variables} "$BASH" --norc --noprofile --noediting +Hm -i"""
# A signal to itself is the one way in which bash gives up a whole line, from inside any loop or function.
_SETUP = r"""unset HISTFILE; set +o history; RESUME
__begin() { local was=$?; __command=$1; trap 'kill -INT $$' USR1; return $was; }
__mark() { builtin printf '\0TOKEN\n' >&189; builtin printf '\0TOKEN %s %s %s\n' "$1" $$ "${2-}" >&188; }
__end() { local code=$? last; trap : USR1; builtin read -r last < /proc/loadavg; __mark $code "${last##* }"; }
trap '__code=$?; { export -p; declare -f; printf "cd %q\n" "$PWD"; } > STATE; __mark $__code' EXIT
readonly PROMPT_COMMAND=__end"""


class Completed(NamedTuple):
    """What a command did. After a time-out its exit code is 124."""

    stdout: str
    stderr: str
    exit_code: int
    timed_out: bool


class Shell:
    """If it exits, as `exit` or `set -e` may make it, the next has its folder, functions and exports."""

    def __init__(self, box: Box, workdir: str, variables: dict[str, str], max_output: int) -> None:
        self._box, self._max_output = box, max_output
        self._script = _START.format(
            kilobytes=box.settings.memory_mb * 1024,
            processes=box.settings.processes,
            disk="hard" if "disk" in box.limits else box.settings.disk_mb * 1024,
            workdir=quote(workdir),
            variables=" ".join(quote(f"{name}={value}") for name, value in variables.items()),
        )
        self._pid = self._last_pid = 0  # in the workspace: the shell's, if it lives, and the newest
        self._is_busy = False
        self._resume = ":"

    async def start(self) -> None:
        pipes = await self._box.start_shell(self._script)
        os.set_blocking(pipes.stdin, False)
        self._input, self._streams = pipes.stdin, [Stream(fd, self._box.mark) for fd in pipes[1:]]
        self._pid = 0
        setup = _SETUP.replace("RESUME", self._resume).replace("STATE", _STATE)
        self._send(f"eval {quote(setup.replace('TOKEN', self._box.token))}")
        self._resume = "[[ -f STATE ]] && . STATE"
        if not await self._wait(60) or not self._pid:
            raise InfraError(f"The workspace's shell does not start: {self._streams[1].take()!r:.300}")

    async def run(self, command: str, stdin: bytes | None, timeout: float) -> Completed:
        if self._is_busy:  # its caller was cancelled
            await self._interrupt()
        if not self._pid or not await self._lives(at_a_glance=True):
            await self.start()
        if stdin is not None:
            code, said = await self._box.do(copying(len(stdin), _INPUT), stdin)
            if code:
                raise OSError(f"The command's input could not be stored: {said.decode(errors='replace')}")
        source = "/dev/null" if stdin is None else _INPUT
        # In a sourced file, bash does not chat about jobs as it does at its prompt.
        running = """builtin . /dev/fd/187 187<<<'builtin eval -- "$__command"'"""
        self._send(f"__begin {quote(command)} && :; {running} <{source} >&188 2>&189")
        if timed_out := not await self._wait(timeout):
            await self._interrupt()
        stdout, stderr = (stream.take().decode(errors="replace") for stream in self._streams)
        return Completed(stdout, stderr, TIMED_OUT if timed_out else self._code, timed_out)

    def _send(self, line: str) -> None:
        self._unsent, self._is_busy = memoryview(f"{line}\n".encode()), True
        for stream in self._streams:
            stream.expect(self._max_output)

    async def _wait(self, timeout: float) -> bool:
        """Whether it has ended. Time in which the machine holds it up does not count, up to a point."""
        out, err = self._streams
        clock, began = FairClock(self._box.process.pid), os.times().elapsed
        looked = began
        while out.fields is None or err.fields is None:
            with suppress(BrokenPipeError):
                self._unsent = await exchange(self._streams, self._input, self._unsent, min(timeout, _POLL))
            now = os.times().elapsed
            if now - looked >= min(timeout, _POLL) or out.is_closed:
                looked = now
                self._box.check_memory()
                if (self._pid and not await self._lives()) or out.is_closed:
                    while any(stream.fields is None and stream.pull() for stream in self._streams):
                        pass
                    if out.fields is None and self._pid:  # it was killed, or became another program
                        out.fields = [b"%d" % (await self._box.do(f"wait {self._pid}"))[0]]
                    break
                if clock.read() >= timeout or now - began > 4 * timeout:
                    return False
        # A shell that has left gives no last process.
        self._code, pid, last = ([*map(int, out.fields or [b"1"]), 0, 0])[:3]
        self._pid, self._last_pid, self._is_busy = pid if last else 0, last, False
        return True

    async def _lives(self, at_a_glance: bool = False) -> bool:
        """Between commands, only a process that an earlier one left behind can have killed it."""
        if at_a_glance and self._last_pid <= self._pid:
            return True
        return (await self._box.do(f"kill -0 {self._pid}"))[0] == 0

    async def _interrupt(self) -> None:
        """Kill what the command started, but not what earlier ones did. A shell that stays away goes too."""
        newer = (
            f"for p in /proc/[0-9]*; do p=${{p#/proc/}}; (( p > {self._last_pid} )) && kill -NAME $p; done"
        )
        killing = "; ".join(newer.replace("NAME", name) for name in ("STOP", "STOP", "KILL"))
        pid, self._unsent = self._pid, self._unsent[:0]
        if pid:
            await self._box.do(f"kill -USR1 {pid}; {killing}")
        if not await self._wait(_GRACE):
            await self._box.do(f"kill -KILL {pid or ''}; {killing}")
            self._pid, self._is_busy = 0, False


def copying(size: int, path: str) -> str:
    """A line that copies its input to a file, and reads all of it even if that fails."""
    folder, file = quote(os.path.dirname(path)), quote(path)
    is_plain = f"{{ [[ ! -e {file} || -f {file} ]] || ! echo Is a directory, or no plain file; }}"
    store = f"{{ [[ -d {folder} ]] || mkdir -p {folder}; }} && {is_plain} && cat > {file}"
    return f"head -c {size} | {{ {store} || ! cat > /dev/null; }}"
