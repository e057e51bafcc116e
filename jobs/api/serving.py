"""Switching what is served on this machine's stable port."""

import os
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from gatelab.backends.machine.cards import card_sets
from gatelab.backends.models import Endpoint, Model
from gatelab.backends.protocol import LOOPBACK
from gatelab.jobs.api.errands import choice_for, in_use, made_whole
from gatelab.jobs.api.running import Watcher, require_key
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.queue.environments import safe_settings
from gatelab.jobs.serving.door import Door
from gatelab.jobs.serving.reconcile import reconcile as reconcile
from gatelab.jobs.serving.reconcile import revive, start_keeper
from gatelab.jobs.serving.sharing import loan_lock
from gatelab.jobs.serving.wishes import State, Wish, Wishes, editing_wishes, read_wishes, turn_lock
from gatelab.store.content import digest
from gatelab.store.errors import LabError, WorkError
from gatelab.store.flocks import is_held
from gatelab.store.lab.candidates import Recorded

Tell = Callable[[str], None]
_POLL = 0.05
_REVIVE_EVERY = 20


@dataclass
class Served:
    name: str
    state: State
    detail: str
    url: str
    lab: Path
    log: Path

    @classmethod
    def of(cls, wish: Wish) -> Served:
        return cls(wish.name, wish.state, wish.detail, wish.url, wish.lab, wish.log)


def served() -> Served | None:
    return Served.of(wish) if (wish := read_wishes().current) else None


def served_log() -> Path:
    wishes = read_wishes()
    if not (log := wishes.last_log):
        raise LabError("Nothing has been served yet. Start with `gatelab serve NAME`.")
    return log


def wish_for(
    workspace: Workspace, name: str, choice: str | None, write: bool, host: str | None, port: int | None, watch: Watcher
) -> Wish:
    """Train and convert what it needs, and freeze it. What is served meanwhile stays."""
    lab, candidate, kept = in_use(workspace, name)
    # A bare model is served to write, whatever its gates ask of it.
    choice = None if write or (name in lab.models and not choice) else choice_for(lab, candidate, choice)
    wishes = read_wishes()
    host, port = host or (wishes.current.host if wishes.current else LOOPBACK), port or (wishes.current or wishes).port
    _require_free(wishes, host, port)
    if kept:
        key = kept.save(workspace.folder)  # another once its program is upgraded, so that it is started again
    else:
        experiment = made_whole(workspace, candidate, choice, watch)
        setups = [model.setup for model in experiment.candidate(candidate).models()]
        key = f"served-{digest(experiment.snapshot.model_dump_json(exclude_defaults=True), setups)}"
        kept = workspace.export_within(experiment, candidate, choice, key)
        kept.save(workspace.folder, key)
    if any(isinstance(table, Recorded) for table in kept.lab.candidates.values()):
        raise LabError(f"{candidate!r} rests on recorded answers, so it cannot answer anything new. Serve another.")
    models = workspace.draft(kept).candidate(candidate).models()
    for model in models:
        _require_reachable(model, port)
    on_card = [model for model in models if model.needs_card]
    count = max((model.gpus for model in on_card), default=0)
    cards = card_sets(count, all(model.uses_torch for model in on_card), name) if count else []
    return Wish(
        token=secrets.token_hex(4),
        name=name,
        lab=workspace.folder.root,
        snapshot=key,
        candidate=candidate,
        choice=choice,
        host=host,
        port=port,
        cards=cards,
        settings=safe_settings(),
    )


def _require_free(wishes: Wishes, host: str, port: int) -> None:
    """Before anything is stopped."""
    holders = [w.keeper_lock for w in (wishes.current, wishes.fallback, wishes.failed) if w and w.port == port]
    if any(map(is_held, holders)) or (port == wishes.port and is_held(turn_lock())):
        return
    try:
        Door(host, port).server_close()
    except OSError as error:
        raise LabError(f"Port {port} of {host} cannot be opened: {error.strerror}. Choose one with --port.") from None


def _require_reachable(model: Model, port: int) -> None:
    if isinstance(model, Endpoint):
        require_key(model)
        address = urlsplit(model.spec.url)
        if address.port == port and address.hostname in (LOOPBACK, "localhost", "::1", "0.0.0.0"):
            raise LabError(
                f"[models.{model.name}] is this very port, so it would ask itself. Serve the model behind it."
            )


def make_wish(wish: Wish) -> Wish:
    """Return the wish that stands, which is the earlier one if that is the same."""
    passing = {"token", "state", "detail", "proven", "settings"}
    with editing_wishes() as wishes:
        before = wishes.current
        if (
            before
            and before.state != "failed"
            and before.model_dump(exclude=passing) == wish.model_dump(exclude=passing)
        ):
            return before
        if before and before.proven and before.state != "failed":
            wishes.fallback = before
        wishes.current, wishes.failed, wishes.last_log = wish, None, wish.log
        start_keeper(wish, os.environ)
    return wish


def await_wish(wish: Wish, tell: Tell) -> Served:
    """Return once it has really answered. If it fails, raise once the earlier one is back."""
    outcome = _settled(wish.token, ("ready", "failed"), tell)
    if not outcome:
        raise WorkError(f"Another command stopped or replaced {wish.name} before it was ready.")
    if outcome.state == "ready":
        return Served.of(outcome)
    standing = "Nothing is served."
    if (earlier := read_wishes().current) and earlier.token != wish.token:
        tell(f"{wish.name} did not start, so {earlier.name} comes back.")
        back = _settled(earlier.token, ("ready", "failed", "paused"), tell)
        states = {"ready": "is served again", "paused": "comes back after the jobs"}
        standing = f"{earlier.name} {states.get(back.state if back else '', 'did not come back either')}."
    raise WorkError(f"{outcome.detail}\n{standing} `gatelab logs --served` has the log of {wish.name}.")


def _settled(token: str, states: tuple[State, ...], tell: Tell) -> Wish | None:
    told, polls = ("waiting", ""), 0
    while True:
        wishes = read_wishes()
        wish = next((each for each in (wishes.current, wishes.failed) if each and each.token == token), None)
        if not wish or wish.state in states:
            return wish
        now = wish.state, wish.detail.partition("\n")[0]
        if now == ("waiting", "") and polls > _REVIVE_EVERY and is_held(loan_lock()):
            now = "waiting", "a job is still using what is served"
        if now != told:
            tell(f"{wish.name}: {', '.join(filter(None, told := now))}")
        if (polls := polls + 1) % _REVIVE_EVERY == 0:
            revive()
        time.sleep(_POLL)


def stop(tell: Tell) -> Served | None:
    """Return what was served, once its memory is free."""
    with editing_wishes() as wishes:
        before, wishes.current, wishes.fallback = wishes.current, None, None
    if before and before.state == "ready" and is_held(loan_lock()):
        tell(f"A job is using {before.name}, which stops when that ends.")
    while is_held(turn_lock()) and not read_wishes().current:
        time.sleep(_POLL)
    for problem in reconcile():
        tell(problem)
    return Served.of(before) if before else None
