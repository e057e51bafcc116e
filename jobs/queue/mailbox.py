"""A named pipe to the worker. It wakes the worker, and carries environments, whose keys must stay off the disk."""

import json
import os
import select
from contextlib import suppress
from pathlib import Path

from gatelab.store.folder import LabFolder, machine_folder

Environments = dict[str, dict[str, str]]
"""By the name of the hand-over."""


def mailbox_path(folder: LabFolder) -> Path:
    # Outside the lab, where a pipe would trip copies and backups. The worker holds this inode while it lives.
    lock = folder.flock("worker").stat()
    return machine_folder() / f"worker-{lock.st_dev}-{lock.st_ino}.pipe"


def create_mailbox(folder: LabFolder) -> int:
    path = mailbox_path(folder)
    path.unlink(missing_ok=True)
    os.mkfifo(path, 0o600)
    # Open for writing too, so that it never reads as closed.
    return os.open(path, os.O_RDWR | os.O_NONBLOCK)


def post(folder: LabFolder, environments: Environments) -> bool:
    """Say whether a worker was there to take the message. Senders must take turns."""
    try:
        descriptor = os.open(mailbox_path(folder), os.O_WRONLY | os.O_NONBLOCK)
        os.set_blocking(descriptor, True)
        with os.fdopen(descriptor, "w") as pipe:
            # The first line break ends whatever a killed sender left unfinished.
            pipe.write(f"\n{json.dumps(environments)}\n")
    except OSError:
        return False
    return True


class Mailbox:
    def __init__(self, descriptor: int) -> None:
        self._descriptor = descriptor
        self._unread = b""

    def collect(self, wait: float = 0) -> list[Environments]:
        while select.select([self._descriptor], [], [], wait)[0]:
            self._unread += os.read(self._descriptor, 1 << 16)
            wait = 0
        *lines, self._unread = self._unread.split(b"\n")
        messages = []
        for line in lines:
            with suppress(ValueError):
                messages.append(json.loads(line))
        return messages
