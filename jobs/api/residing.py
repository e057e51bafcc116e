"""A worker that stays, under systemd, so that a lab's jobs outlast a logout and resume after a restart."""

import os
import sys
import time
from typing import NoReturn

from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.queue.client import wake_worker
from gatelab.store.errors import LabError
from gatelab.store.folder import LabFolder

# Well within the time that the worker waits before it leaves.
_WAKE_EVERY = 1.0
_UNIT = """\
[Unit]
Description=gatelab worker for {description}

[Service]
ExecStart={command}
Environment={environment}
Restart=on-failure
RestartSec=10
# Jobs, and what is served, go on when this stops, and when one of them runs out of memory.
KillMode=process
OOMPolicy=continue

[Install]
WantedBy=default.target
"""


def keep_worker(workspace: Workspace) -> NoReturn:
    """Commands then find the worker running, so their jobs start here and not in their own login session."""
    while True:
        wake_worker(workspace.folder)
        time.sleep(_WAKE_EVERY)


def systemd_unit(folder: LabFolder) -> str:
    words = [sys.executable, "-P", "-m", "gatelab.console.cli.main", "-C", str(folder.root), "worker"]
    settings = [f"{name}={os.environ[name]}" for name in ("PATH", "GATELAB_HOME") if name in os.environ]
    if unprintable := next((text for text in (*words, *settings) if not text.isprintable()), None):
        raise LabError(f"A unit cannot hold {unprintable!r}. Rename that folder.")
    return _UNIT.format(
        description=folder.root.name.replace("%", "%%").rstrip("\\"),
        command=" ".join(_quoted(word.replace("$", "$$")) for word in words),
        environment=" ".join(map(_quoted, settings)),
    )


def _quoted(text: str) -> str:
    return '"' + text.replace("\\", "\\\\").replace('"', '\\"').replace("%", "%%") + '"'
