"""Keeps Python itself from holding up a key while a large report is worked out beside it."""

import gc
import sys
import time

# How long the screen's thread waits for its turn, each of the many times that a key needs one.
_SWITCH_SECONDS = 0.0005
_NEVER = 1 << 30
_WORTH_COLLECTING = 10
_QUIET_SECONDS = 3.0
_BUSY_SECONDS = 0.1
_OVERDUE_SECONDS = 60.0


class Interpreter:
    """A full collection stops every thread, for a second over a million answers. So it waits for a quiet moment."""

    def __init__(self) -> None:
        self._before = sys.getswitchinterval(), gc.get_threshold()
        self._disturbed = self._collected = time.monotonic()
        self._cpu = time.process_time()
        sys.setswitchinterval(_SWITCH_SECONDS)
        gc.set_threshold(*gc.get_threshold()[:2], _NEVER)

    def disturb(self) -> None:
        self._disturbed = time.monotonic()

    def collect_if_quiet(self) -> None:
        if time.process_time() - self._cpu > _BUSY_SECONDS:
            self.disturb()
        now = time.monotonic()
        due = now - self._disturbed > _QUIET_SECONDS or now - self._collected > _OVERDUE_SECONDS
        if gc.get_count()[2] < _WORTH_COLLECTING:
            self._collected = now
        elif due:
            gc.collect()
            self._collected = now
        self._cpu = time.process_time()

    def restore(self) -> None:
        sys.setswitchinterval(self._before[0])
        gc.set_threshold(*self._before[1])
