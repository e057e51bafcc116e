"""A process or a container that gatelab starts. Its log and its end are saved before anything is cleared away.

Each launch is written down before it starts, and its owner holds a lock for it. A record whose lock is free has
lost its owner, and the next command ends it in the same way.
"""

import json
import os
import secrets
import shlex
import subprocess
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil
from pydantic import BaseModel, ValidationError

from gatelab.backends.machine import processes
from gatelab.backends.machine.cards import Card, own_card
from gatelab.backends.machine.engines import Engine, image_digest
from gatelab.backends.machine.memory import wait_until_released
from gatelab.store.errors import WorkError
from gatelab.store.files import write_whole
from gatelab.store.flocks import is_held, locked, try_lock
from gatelab.store.folder import machine_folder

OURS = "[gatelab]"
"""Starts the lines that gatelab adds to a program's log."""
_MARKER = "GATELAB_LAUNCH"
_LABEL = "gatelab.launch"
_GRACE = 5
_ENDED = ("exited", "stopped", "dead", "created", "configured", "initialized")


def current_log() -> Path:
    """Return the log of this job, or of what is served. Inside a user's own program, it is one for the process."""
    return Path(os.environ.get(processes.LOG_VARIABLE) or machine_folder("logs") / f"process-{os.getpid()}.log")


class Offer(BaseModel):
    """A server that is ready, and that a job may borrow."""

    key: str
    url: str
    alias: str
    runtime: str
    constrains: bool
    context: int | None
    slots: int
    opens_thought: bool = False
    """Whether its replies start with reasoning that nothing marks."""


class Record(BaseModel):
    name: str
    log: Path
    offset: int
    """Where its lines begin in the log."""
    card: Card | None = None
    """Whoever ends it may have been given another."""
    command: list[str] = []
    engine: Engine | None = None
    image: str | None = None
    digest: str | None = None
    offer: Offer | None = None

    @property
    def path(self) -> Path:
        return machine_folder("launches") / f"{self.name}.json"

    @property
    def lock(self) -> Path:
        return self.path.with_suffix(".lock")

    @property
    def _evidence(self) -> Path:
        return self.log.with_suffix(f".{self.name}.json")

    def save(self) -> None:
        write_whole(self.path, self.model_dump_json().encode())

    def note(self, text: str) -> None:
        with self.log.open("a", encoding="utf-8") as log:
            log.write(f"{OURS} {text}\n")

    def output(self) -> str:
        with self.log.open("rb") as log:
            log.seek(self.offset)
            return log.read().decode(errors="replace")

    def _container(self) -> dict[str, Any] | None:
        """Found by our label, so that a stranger's container of the same name is never touched."""
        if self.engine and (found := self.engine.run("ps", "-aq", "--filter", f"label={_LABEL}={self.name}").split()):
            return self.engine.inspect("container", found[0])
        return None

    def _marked(self) -> list[psutil.Process]:
        return processes.with_descendants(processes.marked(self.name, _MARKER))

    def pids(self) -> list[int]:
        if not self.engine:
            return [process.pid for process in self._marked()]
        with suppress(psutil.Error):
            if (container := self._container()) and (pid := container["State"]["Pid"]):
                return [process.pid for process in processes.with_descendants([psutil.Process(pid)])]
        return []

    def end(self, orphaned: bool = False) -> None:
        """Stop it, save what is known of it, and only then remove it."""
        if not self.log.parent.is_dir():  # its lab was moved or deleted
            self.log, self.offset = machine_folder("logs") / f"{self.name}.log", 0
        if orphaned:
            self.note(f"{self.name} is being ended, as what started it was cancelled or killed.")
        pids, container = self.pids(), self._container()
        stopped = bool(container and container["State"]["Status"] not in _ENDED)
        if self.engine and container and stopped:
            # An engine that was killed as it stopped or removed one refuses this for good. Only force then works.
            with suppress(WorkError):
                self.engine.run("stop", "-t", str(_GRACE), container["Id"])
        processes.end_all(self._marked, _GRACE)
        if self.engine and (container := self._container()):
            if not self._evidence.exists():  # or it is half removed, and has less to tell
                self._save_evidence(self.engine, container, stopped)
            self.engine.run("rm", "--force", "--volumes", container["Id"])
        wait_until_released(self.card or own_card(), pids)
        self.path.unlink(missing_ok=True)
        self.lock.unlink(missing_ok=True)

    def _save_evidence(self, engine: Engine, container: dict[str, Any], stopped: bool) -> None:
        state = container["State"]
        with self.log.open("a", encoding="utf-8") as log:
            # The stream into the log ends early if gatelab is killed.
            whole = Counter(engine.run("logs", container["Id"]).splitlines())
            log.writelines(f"{line}\n" for line in (whole - Counter(self.output().splitlines())).elements())
            log.flush()
            os.fsync(log.fileno())
        evidence = {
            "exit_code": state["ExitCode"],
            "oom_killed": state["OOMKilled"],
            "stopped_by_gatelab": stopped,
            "error": state.get("Error") or None,
            "image": self.image,
            "image_digest": self.digest,
            "command": self.command,
        }
        write_whole(self._evidence, json.dumps(evidence, indent=2).encode())
        self.note(
            f"The container {self.name} {'was stopped' if stopped else 'ended'} with exit code {state['ExitCode']}; "
            f"OOM-killed: {'yes' if state['OOMKilled'] else 'no'}; image digest {self.digest}."
        )


class Launch:
    def __init__(self) -> None:
        log = current_log()
        log.touch()
        self.record = Record(
            name=f"gatelab-{secrets.token_hex(6)}", log=log, offset=log.stat().st_size, card=own_card()
        )
        self._lock = try_lock(self.record.lock)
        self._process: subprocess.Popen[bytes] | None = None

    def start_process(
        self, command: Sequence[str], env: Mapping[str, str], inherited: Mapping[str, str] = os.environ
    ) -> None:
        """`env` is logged, and `inherited` is not."""
        self.record.command = list(command)
        self.record.save()
        self.record.note(f"Starting: {shlex.join([*(f'{name}={value}' for name, value in env.items()), *command])}")
        self._spawn(command, {**inherited, **env})

    def create_container(
        self, engine: Engine, image: str, flags: Sequence[str], command: Sequence[str], env: Mapping[str, str]
    ) -> dict[str, Any]:
        """Return the engine's description of it. A container that was created before, and never started, goes."""
        record = self.record
        if record.engine:
            engine.run("rm", record.name)
        record.engine, record.image, record.digest = engine, image, image_digest(engine.pulled(image, record.log))
        ours = ["--name", record.name, "--label", f"{_LABEL}={record.name}", "--log-driver", "json-file"]
        settings = [f"--env={name}={value}" for name, value in env.items()]
        record.command = [engine.program, "create", *ours, *settings, *flags, image, *command]
        record.save()
        engine.run(*record.command[1:], env=self._marking(os.environ))
        return engine.inspect("container", record.name)

    def start_container(self) -> None:
        assert self.record.engine
        self.record.note(f"Starting: {shlex.join(self.record.command)}")
        self._spawn([self.record.engine.program, "start", "--attach", self.record.name], os.environ)

    def _marking(self, env: Mapping[str, str]) -> dict[str, str]:
        # Without SPT_NOENV, a process that renames itself, as vLLM's do, wipes its marker.
        # It is not marked as the job's, since a job's processes are killed with nothing saved.
        return {**processes.outside_any_job(env), _MARKER: self.record.name, "SPT_NOENV": "1"}

    def _spawn(self, command: Sequence[str], env: Mapping[str, str]) -> None:
        try:
            self._process = processes.start_detached(list(command), Path.cwd(), self.record.log, [], self._marking(env))
        except OSError as error:
            raise WorkError(f"{command[0]} could not be started: {error.strerror}.") from None

    def exit_code(self, wait: float = 0) -> int | None:
        """Return None while it runs."""
        assert self._process
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait)
        return self._process.returncode

    def close(self) -> None:
        if self._lock is None:
            return
        try:
            code = self._process.poll() if self._process else None
            self.record.end()
            if self._process and not self.record.engine:
                self.record.note("It was stopped." if code is None else f"It ended with {_how(code)}.")
        finally:
            os.close(self._lock)
            self._lock = None
        if self._process:
            self._process.poll()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _how(code: int) -> str:
    return f"exit code {code}" if code >= 0 else f"signal {-code}"


def records() -> Iterator[Record]:
    for path in sorted(machine_folder("launches").glob("*.json")):
        with suppress(FileNotFoundError, ValidationError):
            yield Record.model_validate_json(path.read_bytes())


def offered(key: str, log: Path) -> Record | None:
    """Return a live server for the model with this key, among those that write to a log."""
    return next((r for r in records() if r.offer and (r.offer.key, r.log) == (key, log) and is_held(r.lock)), None)


def end_orphans() -> list[str]:
    """End every launch that has lost its owner. Return what could not be ended, and is tried again next time."""
    problems: dict[str, str] = {}
    while orphans := [record for record in records() if not is_held(record.lock) and record.name not in problems]:
        # Whoever comes second waits here, and so never starts a model in memory that is still taken.
        with locked(machine_folder() / "orphans.lock"):
            for record in (record for record in orphans if record.path.exists()):
                try:
                    record.end(orphaned=True)
                except (WorkError, OSError) as error:
                    problems[record.name] = f"{record.name} is left for now: {error}"
    return list(problems.values())
