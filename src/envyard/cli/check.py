"""`envyard check`."""

from typing import Annotated

from cyclopts import Parameter

from envyard.audit.check import check
from envyard.cli.support import ascii_json, json_object, run_command
from envyard.ui.findings import show_report


def check_command(
    env: str,
    /,
    *,
    env_args: Annotated[str | None, Parameter(alias="-a")] = None,
    step_timeout: float = 10.0,
    json: bool = False,
) -> int:
    """Look for faults in an environment's reward and tasks. Needs no model.

    Args:
        env: A module's name, its folder, a .py file, or a .toml mix.
        env_args: The module's arguments, as a JSON object.
        step_timeout: Seconds after which a call into the environment counts as hung. By default 10.
        json: Print the findings as one JSON object.
    """
    report = run_command(check(env, json_object(env_args, "-a"), step_timeout))
    ok = all(finding.severity != "error" for finding in report.findings)
    print(ascii_json({"ok": ok, **report._asdict()}) if json else show_report(report))
    return int(not ok)
