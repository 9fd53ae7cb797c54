"""`envyard uninstall`."""

from envyard.hub.install import uninstall


def uninstall_command(name: str, /) -> None:
    """Remove a module that `envyard install` installed. An editable module's own folder stays.

    Args:
        name: Its name, as `envyard list` shows it.
    """
    uninstall(name)
    print(f"Uninstalled {name}.")
