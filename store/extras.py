"""How to install what an extra holds."""

import shlex
import sys


def install_command(extra: str) -> str:
    """Name its libraries themselves: on PyPI `gatelab[EXTRA]` is not ours, and a wheel leaves no folder to name."""
    from importlib.metadata import requires

    marked = (requirement.partition(";") for requirement in requires("gatelab") or ())
    libraries = [library.strip() for library, _, marker in marked if marker.strip() == f'extra == "{extra}"']
    return shlex.join([sys.executable, "-m", "pip", "install", *libraries])
