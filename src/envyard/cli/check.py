"""`envyard check`."""

from envyard.audit.check import check
from envyard.cli.findings import show_report
from envyard.cli.support import EnvArgs, ascii_json, json_object, run_async


def check_command(
    env: str,
    /,
    *,
    env_args: EnvArgs = None,
    roles: str | None = None,
    step_timeout: float = 10.0,
    json: bool = False,
) -> int:
    """Look for faults in an environment's reward and tasks. Needs no model.

    Args:
        env: A module's name, its folder, a .py file, or a .toml mix.
        env_args: The module's arguments, as a JSON object.
        roles: The helper models, as a JSON object with a name or a model table for each role.
        step_timeout: Seconds after which a call into the environment counts as hung. By default 10.
        json: Print the findings as one JSON object.
    """
    report = run_async(check(env, json_object(env_args), step_timeout, json_object(roles, "--roles")))
    print(ascii_json({"ok": report.ok, **report._asdict()}) if json else show_report(report))
    return int(not report.ok)
