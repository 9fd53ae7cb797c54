"""`envyard pull`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from envyard.hub.pull import folder_name, pull
from envyard.rollout.options import load_dotenv
from envyard.ui.progress import show_notices
from envyard.ui.text import printable


def pull_command(slug: str, /, *, output_dir: Annotated[Path | None, Parameter(alias="-o")] = None) -> None:
    """Fetch a module's source from the Prime hub, to edit. Local changes are never overwritten.

    Args:
        slug: OWNER/NAME, or OWNER/NAME@VERSION.
        output_dir: The module's folder. By default ./environments/NAME.
    """
    load_dotenv()
    usual = Path("environments", folder_name(slug))
    target = (output_dir or usual).expanduser()
    with show_notices():
        origin = pull(slug, target)
    print(printable(f"Pulled {origin} into {target}."))
