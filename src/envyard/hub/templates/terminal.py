"""Tasks for a shell, each a folder in Harbor's format."""

from pathlib import Path

import envyard as ey


@ey.entry_point
def load_environment(agent: str | None = None) -> ey.Environment:
    return ey.load("terminal-tasks", path=str(Path(__file__).with_name("tasks")), agent=agent)
