"""Makes one wish come true, and keeps it so: holds the port, starts the model, and gives way to jobs.

The model lives in a process of its own, so that ending that frees all its memory at any moment.
"""

import json
import os
import select
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from gatelab.backends.machine import processes
from gatelab.backends.machine.cards import card_lock, members, visible_setting
from gatelab.backends.machine.restoring import restore_under_way
from gatelab.jobs.queue.leases import Busy, Leases
from gatelab.jobs.serving.door import Door
from gatelab.jobs.serving.handover import Handover, open_door
from gatelab.jobs.serving.reconcile import revive, sweep
from gatelab.jobs.serving.sharing import claim_lock, loan_lock, occupant_lock
from gatelab.jobs.serving.wishes import State, Wish, editing_wishes, read_wishes, turn_lock
from gatelab.store.flocks import is_held, try_lock

_TICK = 0.1
# Longer than the gap between two jobs, so that the model is not loaded only to be paused again.
_SETTLE = 2.0
# The waits after failed starts, since memory that another program has just taken or freed needs time to settle.
_BACK_OFF = (5, 30)
_MOST_FAILURES = len(_BACK_OFF) + 1
_HANDOVER_PATIENCE = 30
_STOP_PATIENCE = 60


def _any_held(lock: Callable[[str], Path], card_set: str | None) -> bool:
    return any(is_held(lock(card)) for card in members(card_set))


class Keeper:
    def __init__(self, wish: Wish) -> None:
        self._wish = wish
        self._said: tuple[State, str] | None = None
        self._failures = 0

    def run(self) -> None:
        """As a fallback it stands by, and so keeps the environment that it was started in."""
        while (wishes := read_wishes()).find(self._wish.token):
            if wishes.is_current(self._wish.token) and (turn := try_lock(turn_lock())) is not None:
                self._said, self._failures = None, 0
                self._take_turn(turn)
            time.sleep(_TICK)
        self._wish.keeper_lock.unlink(missing_ok=True)
        revive()

    @property
    def _wanted(self) -> bool:
        return read_wishes().is_current(self._wish.token)

    def _say(self, state: State, detail: str = "") -> None:
        if self._said == (state, detail):
            return
        self._said = state, detail
        print(f"[gatelab] {time.strftime('%F %T')} {self._wish.name}: {state}{detail and f', {detail}'}")
        with editing_wishes() as wishes:
            if not (wish := wishes.find(self._wish.token)):
                return
            wish.state, wish.detail = state, detail
            wish.proven |= state == "ready"
            if wish is wishes.current and state == "ready":
                wishes.fallback, wishes.port = None, wish.port
            if wish is wishes.current and state == "failed" and not wish.proven:
                wishes.current, wishes.fallback, wishes.failed = wishes.fallback, None, wish
                if wishes.current:
                    wishes.current.state, wishes.current.detail = "waiting", ""
            self._wish = wish

    def _take_turn(self, turn: int) -> None:
        try:
            door = open_door(self._wish.host, self._wish.port)
        except OSError as error:
            self._say("failed", f"{self._wish.url} cannot be opened: {error.strerror}. Choose another with --port.")
            os.close(turn)
            time.sleep(_SETTLE * self._wish.proven)
            return
        while self._wanted:
            if self._failures < _MOST_FAILURES:
                self._serve_once(door, turn)
                self._back_off(door)
            else:
                self._hold(door)
        self._end_turn(door, turn)

    def _back_off(self, door: Door) -> None:
        if 0 < self._failures < _MOST_FAILURES:
            until = time.monotonic() + _BACK_OFF[self._failures - 1]
            while self._wanted and time.monotonic() < until:
                self._hold(door)

    def _end_turn(self, door: Door, turn: int) -> None:
        """Keep the port open until the next keeper has it, if there is one."""
        deadline = time.monotonic() + _HANDOVER_PATIENCE
        with Handover(door) as handover:
            if not self._successor():
                door.server_close()  # `gatelab stop` returns once the turn is free
            os.close(turn)
            while door.fileno() >= 0 and (name := self._successor()) and time.monotonic() < deadline:
                if not handover.give():
                    door.turn_away(name, "waiting")

    def _successor(self) -> str | None:
        wish = read_wishes().current
        return wish.name if wish and wish.token != self._wish.token and wish.port == self._wish.port else None

    def _hold(self, door: Door) -> None:
        state = self._said[0] if self._said else "waiting"
        door.turn_away(self._wish.name, state)

    def _lease_a_card(self, door: Door, leases: Leases) -> None:
        """Only for starting. Once ready, it leaves the card to jobs, which borrow the model or have it paused."""
        free_since = time.monotonic() - _SETTLE * (self._said is None)
        while self._wish.cards and self._wanted:
            try:
                if restore_under_way():  # what comes back takes its memory first, and this model what is left
                    raise Busy("waits for what was evicted to be restored")
                if time.monotonic() - free_since >= _SETTLE or all(_any_held(card_lock, c) for c in self._wish.cards):
                    leases.take_card(self._wish.cards, f"the start of {self._wish.name}, which is served", set())
                    return
            except Busy as reason:
                free_since = time.monotonic()
                self._say("paused" if self._wish.proven else "waiting", f"it {reason}")
            self._hold(door)

    def _serve_once(self, door: Door, turn: int) -> None:
        with ExitStack() as held:
            leases = Leases()
            held.callback(leases.close)
            self._lease_a_card(door, leases)
            if not self._wanted:
                return
            shared = [turn, *(self._lock(door, occupant_lock(card), held) for card in members(leases.card))]
            self._say("starting")
            sweep()
            process, report = self._start(door, shared, leases.card)
            with os.fdopen(report, "rb") as pipe:
                while self._wanted and not select.select([pipe], [], [], 0)[0]:
                    self._hold(door)
                outcome = json.loads(pipe.readline() or "{}") if self._wanted else None
            if outcome and "runtime" in outcome:
                leases.close()
                self._stay_ready(process, leases.card, outcome["runtime"], held)
            self._stop(door, process)
            if outcome is not None and "runtime" not in outcome:
                self._failed(
                    outcome.get("error") or f"It ended with status {process.returncode}, perhaps for lack of memory."
                )

    def _lock(self, door: Door, path: Path, held: ExitStack) -> int:
        while (lock := try_lock(path)) is None:
            self._hold(door)
        held.callback(os.close, lock)
        return lock

    def _start(self, door: Door, shared: list[int], card: str | None) -> tuple[subprocess.Popen[bytes], int]:
        report, reporter = os.pipe()
        arguments = [self._wish.token, str(door.fileno()), str(reporter)]
        process = subprocess.Popen(
            processes.python("-m", "gatelab.jobs.serving.answerer", *arguments),
            env=os.environ | (visible_setting(card) if card else {}),
            pass_fds=[*shared, door.fileno(), reporter],
        )
        os.close(reporter)
        return process, report

    def _stay_ready(self, process: subprocess.Popen[bytes], card: str | None, runtime: str, held: ExitStack) -> None:
        self._failures = 0
        self._say("ready", runtime)
        while process.poll() is None:
            claimed = _any_held(claim_lock, card)
            if (claimed or not self._wanted) and (loan := try_lock(loan_lock())) is not None:
                held.callback(os.close, loan)
                self._say("paused", "a job needs its card" if claimed else "it is being stopped")
                return
            time.sleep(_TICK)
        self._say("starting", "it died, and is started again")

    def _stop(self, door: Door, process: subprocess.Popen[bytes]) -> None:
        process.send_signal(signal.SIGTERM)
        deadline = time.monotonic() + _STOP_PATIENCE
        while process.poll() is None:
            if time.monotonic() > deadline:
                process.kill()
            self._hold(door)
        sweep()

    def _failed(self, error: str) -> None:
        self._failures += 1
        again = self._wish.proven and self._failures < _MOST_FAILURES
        self._say("starting" if again else "failed", error)


if __name__ == "__main__":
    with editing_wishes() as _wishes:  # whoever starts it is still writing them
        _wish = _wishes.find(sys.argv[1])
    if _wish:
        Keeper(_wish).run()
