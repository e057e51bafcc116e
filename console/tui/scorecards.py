"""A gate's scorecard, which fills in as its answers arrive."""

import time
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.widgets import Static
from textual.worker import Worker

from gatelab.console.exports.document import Document, Paragraph
from gatelab.console.exports.scorecard import scorecard_document
from gatelab.console.exports.terminal import Rendered
from gatelab.console.tui.background import Background
from gatelab.jobs.api import reports
from gatelab.jobs.api.workspace import Workspace
from gatelab.store.errors import LabError

# Scoring takes at most about a quarter of a core from the jobs.
_REST_FACTOR = 3


class ScorecardView(VerticalScroll):
    DEFAULT_CSS = "ScorecardView { padding: 0 1; scrollbar-size-vertical: 1; }"
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding("g", "next_gate", "Next gate"),
        Binding("j", "scroll_down", "Down", show=False),
        Binding("k", "scroll_up", "Up", show=False),
    ]

    def __init__(self, workspace: Workspace, background: Background, id: str) -> None:
        super().__init__(id=id)
        self._workspace = workspace
        self._background = background
        self._body = Static("Scoring...")
        self._gate_number = 0
        self._shown: object = None
        self._scoring: Worker[None] | None = None
        self._rest_until = 0.0

    def compose(self) -> ComposeResult:
        yield self._body

    def take_focus(self) -> None:
        self.focus()

    def poll(self) -> None:
        wanted = (self._gate_number, reports.change_mark(self._workspace))
        busy = (self._scoring and not self._scoring.is_finished) or time.monotonic() < self._rest_until
        if wanted != self._shown and not busy:
            self._shown = wanted
            self._scoring = self._background.call(self._score, lambda document: self._body.update(Rendered(document)))

    def _score(self, workspace: Workspace) -> Document:
        started = time.monotonic()
        if not (gates := reports.gates_with_runs(workspace)):
            return [Paragraph("No gate has run yet. Press r to run all that is stale.")]
        try:
            card = reports.latest_scorecard(workspace, gates[self._gate_number % len(gates)])
        except LabError as error:
            return [Paragraph(str(error))]
        self._rest_until = time.monotonic() + _REST_FACTOR * (time.monotonic() - started)
        return scorecard_document(card)

    def action_next_gate(self) -> None:
        self._gate_number += 1
        self._rest_until = 0
        self.poll()
