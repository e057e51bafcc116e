"""Passes the stable port's socket from one keeper to the next, so that a switch refuses no connection."""

import os
import select
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from gatelab.jobs.serving.door import Door
from gatelab.store.folder import machine_folder

_PATIENCE = 10


@contextmanager
def _meeting_place() -> Iterator[Path]:
    """By way of a descriptor, since a socket's path may have only 107 bytes."""
    folder = os.open(machine_folder("serving"), os.O_RDONLY)
    try:
        yield Path(f"/proc/self/fd/{folder}/door.sock")
    finally:
        os.close(folder)


class Handover:
    """Make one while still holding the turn, so that whoever has that next finds it."""

    def __init__(self, door: Door) -> None:
        self._door, self._listener = door, socket.socket(socket.AF_UNIX)
        with _meeting_place() as place:
            place.unlink(missing_ok=True)
            self._listener.bind(str(place))
        self._listener.listen()

    def give(self) -> bool:
        """Say whether the next keeper has come for the socket."""
        if not select.select([self._listener], [], [], 0)[0]:
            return False
        with suppress(OSError), self._listener.accept()[0] as taker, self._door:
            socket.send_fds(taker, [repr(self._door.wanted).encode()], [self._door.fileno()])
        return True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        # The port first, as a taker that is turned away opens it at once.
        self._door.server_close()
        self._listener.close()


def open_door(host: str, port: int) -> Door:
    """Take over the last keeper's socket if that is for this address, and otherwise open a new one."""
    address, descriptors = b"", list[int]()
    with suppress(OSError), socket.socket(socket.AF_UNIX) as giver, _meeting_place() as place:
        giver.settimeout(_PATIENCE)
        giver.connect(str(place))
        address, descriptors, _, _ = socket.recv_fds(giver, 1024, 1)
        giver.recv(1)  # ends once the giver has closed its copy
    for descriptor in descriptors:
        if address == repr((host, port)).encode():
            return Door(host, port, socket.socket(fileno=descriptor))
        os.close(descriptor)
    return Door(host, port)
