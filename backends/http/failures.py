"""Tells a row that failed from an endpoint that is failing."""

from dataclasses import replace
from typing import NamedTuple

from gatelab.backends.protocol import Sink
from gatelab.store.errors import WorkError
from gatelab.store.records import Reply

REFUSED = "refused by the endpoint"
_MOST_IN_A_ROW = 64
# Fewer may just be the rows that the endpoint will not take, left over from an earlier run.
_ENOUGH_TO_BLAME_THE_SETTINGS = 8


class Outcome(NamedTuple):
    reply: Reply
    said: str = ""
    """The endpoint's own words for an error. They may quote the prompt, so only the log gets them."""


class Failures:
    """Holds failures back until the endpoint shows that it works. If the job fails, they are never stored, and
    so are asked again as soon as it resumes."""

    def __init__(self, place: str, sink: Sink, before: "Failures | None" = None) -> None:
        """A job that asks in rounds carries on from the round `before`."""
        self.any_answered: bool = before.any_answered if before else False
        self._lost_in_a_row: int = before._lost_in_a_row if before else 0
        self._place = place
        self._sink = sink
        self._held: list[tuple[int, int, Outcome]] = []
        self._logged: set[str | None] = set()

    def take(self, index: int, row: int, outcome: Outcome) -> None:
        """`row` is the same for the requests that put one text in several orders."""
        reply = outcome.reply
        if outcome.said and reply.cause not in self._logged:
            self._logged.add(reply.cause)
            print(f"The endpoint said: {outcome.said}", flush=True)
        if reply.transient or (reply.cause == REFUSED and not self.any_answered):
            self._held.append((index, row, outcome))
            self._lost_in_a_row += reply.transient
            if self._lost_in_a_row + self._refused_rows() >= _MOST_IN_A_ROW:
                raise self._giving_up()
            return
        self._sink(index, reply)
        if not outcome.said:
            self.any_answered, self._lost_in_a_row = True, 0
            self._release()

    def finish(self) -> None:
        if self._refused_rows() >= _ENOUGH_TO_BLAME_THE_SETTINGS:
            raise self._giving_up()
        self._release()

    def _refused_rows(self) -> int:
        return len({row for _, row, held in self._held if not held.reply.transient})

    def _release(self) -> None:
        for index, _, (reply, _) in self._held:
            # With no answer to compare it to, a refusal may be the settings' fault, so a later run asks again.
            unsure = reply.cause == REFUSED and not self.any_answered
            self._sink(index, replace(reply, transient=True) if unsure else reply)
        self._held = []

    def _giving_up(self) -> WorkError:
        reply, said = self._held[-1][2]
        count = max(len(self._held), self._lost_in_a_row)
        return WorkError(
            f"{self._place} failed {count} requests in a row ({said or reply.cause}). "
            "Mend the server or the setting, then run the command again; the answers so far are kept."
        )
