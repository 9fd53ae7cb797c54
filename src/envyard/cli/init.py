"""`envyard init`."""

from envyard.hub.scaffold import Kind, scaffold


def init_command(name: str, /, *, kind: Kind = "single") -> None:
    """Start a new module under ./environments, from one that works.

    Args:
        name: The module's name.
        kind: One turn, several turns, tools, a Gym-style simulator, code, or a terminal. By default single.
    """
    folder = scaffold(name, kind)
    print(f"Created {folder}. Try it:\n  envyard eval {name} -m oracle -n 5\n  envyard check {name}")
