"""Docker and Podman, through their command lines, which agree on all that gatelab asks of them."""

import json
import os
import shutil
import subprocess
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from gatelab.backends.machine.cards import CPU, Card
from gatelab.store.errors import LabError, WorkError

ENGINES = ("docker", "podman")
INSTALL_ENGINE = "Install Docker or Podman from your distribution, and for a GPU the NVIDIA Container Toolkit."
_PATIENCE = 120


@dataclass(frozen=True)
class Engine:
    program: str
    podman: bool

    def run(self, *arguments: str, env: Mapping[str, str] | None = None) -> str:
        """Return what it printed, on either stream for `logs`."""
        errors = subprocess.STDOUT if arguments[0] == "logs" else subprocess.PIPE
        command = [self.program, *arguments]
        try:
            ended = subprocess.run(
                command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=errors, env=env, timeout=_PATIENCE
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise WorkError(f"`{self.name} {arguments[0]}` failed: {error}") from None
        if ended.returncode:
            said = (ended.stderr or ended.stdout).decode(errors="replace").strip()
            raise WorkError(f"`{self.name} {arguments[0]}` failed: {said[-1000:]}")
        return ended.stdout.decode(errors="replace")

    @property
    def name(self) -> str:
        return Path(self.program).name

    def inspect(self, kind: str, name: str) -> dict[str, Any]:
        return dict(json.loads(self.run(kind, "inspect", name))[0])

    def image(self, name: str) -> dict[str, Any] | None:
        """Return None for an image that has not been pulled."""
        try:
            return self.inspect("image", name)
        except WorkError:
            return None

    def pulled(self, name: str, log: Path) -> dict[str, Any]:
        if found := self.image(name):
            return found
        with log.open("ab") as output:
            command = [self.program, "pull", name]
            subprocess.run(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, check=False)
        if found := self.image(name):
            return found
        raise WorkError(f"{name} could not be pulled.")

    def card_flags(self, *cards: Card) -> list[str]:
        if cards[0].id == CPU:
            return []
        if self.podman:
            return [
                word for c in cards for word in ("--device", f"nvidia.com/gpu={c.id if c.index is None else c.index}")
            ]
        devices = f"device={','.join(card.id for card in cards)}"
        # Docker reads the value as a line of CSV.
        return ["--gpus", f'"{devices}"' if len(cards) > 1 else devices]

    def mount_flags(self, readable: Iterable[Path], writable: Iterable[Path] = ()) -> list[str]:
        """Show paths at the same place inside, with all that their links lead through."""
        modes = {shown: "ro" for path in readable for shown in _behind_links(path)} | dict.fromkeys(writable, "rw")
        for path in modes:
            if ":" in str(path):
                raise LabError(f"{path} holds a colon, so a container cannot mount it. Move or rename it.")
        # Relabelling for SELinux would change the user's own files.
        unlabelled = ["--security-opt", "label=disable"]
        return [*unlabelled, *(f"--volume={path}:{path}:{mode}" for path, mode in sorted(modes.items()))]

    def own_user_flags(self) -> list[str]:
        """Make what a container writes ours. Without root, an engine maps its root to us already."""
        if self.podman or "rootless" in self.run("info", "--format", "{{.SecurityOptions}}"):
            return []
        return ["--user", f"{os.getuid()}:{os.getgid()}"]


def _behind_links(path: Path) -> set[Path]:
    """The hub's cache is a folder of links, to files that may be links again."""
    shown = {path}
    for link in path.iterdir() if path.is_dir() else ():
        while link.is_symlink():
            link = Path(os.path.normpath(link.parent / link.readlink()))
            if link.exists() and not link.is_relative_to(path):
                shown.add(link.parent if link.parent.name == "blobs" else link)
    return shown


def engine_named(name: str) -> Engine:
    """Raise with the reason if it cannot run containers."""
    if not (program := shutil.which(name)):
        raise LabError(f"{name} is not installed")
    engine = Engine(program, podman=name == "podman")
    try:
        # Some systems install Podman under Docker's name.
        return Engine(program, podman=engine.podman or "podman" in engine.run("version").lower())
    except WorkError as error:
        raise LabError(str(error).rstrip(".")) from None


@cache
def find_engine(wanted: str | None) -> Engine:
    problems = []
    for name in [wanted] if wanted else ENGINES:
        try:
            return engine_named(name)
        except LabError as error:
            problems.append(str(error))
    raise LabError(f"`image` needs a container engine: {'; '.join(problems)}. {INSTALL_ENGINE}")


def image_digest(image: Mapping[str, Any]) -> str:
    return str(next(iter(image.get("RepoDigests") or []), image["Id"]))
