"""A gate's scorecard, which fills in as its answers arrive."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from rich.text import Text
from textual.app import ComposeResult

from gatelab.console.exports.document import Bullets, Document, Heading, counted
from gatelab.console.exports.markdown import to_markdown
from gatelab.console.exports.scorecard import scorecard_document, verdict_in_words
from gatelab.console.tui.background import Feed
from gatelab.console.tui.commands import open_form
from gatelab.console.tui.dialogs import Reader
from gatelab.console.tui.forms import Choice, Picker
from gatelab.console.tui.pane import Pane
from gatelab.console.tui.views import figures
from gatelab.console.tui.views.history import HistoryScreen
from gatelab.console.tui.views.rows import RowsScreen
from gatelab.console.tui.widgets.canvas import Page
from gatelab.console.tui.widgets.charts import INTERVAL_KEY
from gatelab.console.tui.widgets.listing import Column, Grid
from gatelab.console.tui.widgets.text import abridged, line, passage, state
from gatelab.jobs.api import reports
from gatelab.jobs.api.history import Scored, scored
from gatelab.jobs.api.pulse import Pulse
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.scoring.card import Scorecard
from gatelab.store.errors import LabError
from gatelab.store.files import write_whole

if TYPE_CHECKING:
    from gatelab.console.tui.app import Console

_ROOM_FOR_INTERVALS = 140
_LINES_BEFORE_OTHERS = 20


class ScorecardsView(Pane):
    DEFAULT_CSS = "ScorecardsView > Page.snug { max-height: 25%; }"
    PLACE = "Scorecards"
    main: Grid[str]

    def __init__(self, frame: Console, gate: str = "", run: int | None = None) -> None:
        """With a run, it stays on that one."""
        super().__init__(frame)
        self.main = Grid([], self._cells, str, heading="Candidates", classes="snug")
        self._verdict = Page("Scorecards", "snug", keys="v")
        self.detail = self._plots = Page(INTERVAL_KEY)
        self._gate, self._gates, self._run = gate, list[str](), run
        self._scored: Scored | None = None
        self._metrics: list[str] = []
        self._lane = self.lane()
        self._feed = Feed(self._lane, self._show, self._refuse)
        self._refuse("Scoring...")

    def compose(self) -> ComposeResult:
        yield from (self._verdict, self.main, self._plots)

    def poll(self, pulse: Pulse, at_once: bool = False) -> None:
        self._feed.want((self._gate, self._run or pulse.results), partial(self._score, self._gate), at_once)

    def _score(self, gate: str, workspace: Workspace) -> tuple[list[str], Scored | str]:
        gates = reports.gates_with_runs(workspace)
        if not gates and not workspace.lab.gates:
            return gates, "The lab has no gate. Press e, and add one."
        if not gates or (gate and gate not in gates):
            return gates, f"{f'The gate {gate} has not' if gate else 'No gate has'} run yet. R runs all that is stale."
        try:
            return gates, scored(workspace, gate or gates[0], self._run)
        except LabError as error:
            return gates, str(error)

    def _refuse(self, why: str) -> None:
        self._scored = None
        self._verdict.show(passage(why), heading=f"Gate {self._gate}" if self._gate else "Scorecards")
        self.main.display = self._plots.display = False

    def _show(self, found: tuple[list[str], Scored | str]) -> None:
        self._gates, outcome = found
        if isinstance(outcome, str):
            self._refuse(outcome)
        else:
            self._show_card(outcome)
        self.frame.show_bars()

    def _show_card(self, found: Scored) -> None:
        card, before = found.card, self._scored and self._metric
        self._scored, self._metrics = found, figures.metrics_in_order(card)
        self.main.display = self._plots.display = True
        self.main.columns = [Column("Candidate", 40), *(Column(metric, 44) for metric in self._metrics)]
        self.main.column = self._metrics.index(before) + 1 if before in self._metrics else 1
        self.main.show([*card.candidates])
        among = f" ({self._gates.index(card.gate) + 1} of {len(self._gates)})" if len(self._gates) > 1 else ""
        words = self._banner(card) if card.provisional else passage(verdict_in_words(card), "bold")
        self._verdict.show(words, heading=f"Gate {card.gate}{among}, run {found.run}")
        self.moved()

    def _banner(self, card: Scorecard) -> Text:
        pending, pulse = sum(entry.pending for entry in card.candidates.values()), self.frame.pulse
        said = f" {counted(pending, 'answer')} pending. A figure with ~ covers only the rows so far."
        said = said if pending else " A bench, a calibration or what is in service is pending."
        if not self._run and pulse and not (pulse.running or pulse.queued):
            said += "\nNo job is under way: 2 shows why, and R runs the rest."
        return Text.assemble((" PROVISIONAL ", "bold reverse yellow"), said)

    @property
    def _metric(self) -> str:
        return self._metrics[self.main.column - 1]

    def _cells(self, name: str) -> list[Text]:
        if not self._scored:
            return [Text()] * len(self.main.columns)
        card, wide = self._scored.card, self.frame.size.width >= _ROOM_FOR_INTERVALS
        entry, widest = card.candidates[name], min(max(line(each).cell_len for each in card.candidates), 28)
        standing: str = "pending" if entry.pending else entry.verdict
        standing = "control" if name == card.control else "opponent" if name in card.baselines else standing
        first = Text.assemble(abridged(name, widest), " ", state(standing))
        return [first, *(figures.cell(entry, metric, wide) for metric in self._metrics)]

    def moved(self) -> None:
        if not self._scored:
            return
        card = self._scored.card
        others = [metric for metric in figures.deciding_metrics(card) if metric != self._metric]
        room = max((self.frame.size.height - _LINES_BEFORE_OTHERS) // (len(card.candidates) + 3), 0)
        deciding = [plot for metric in others[:room] for plot in figures.plots(card, metric)[:1]]
        self._plots.show(*figures.plots(card, self._metric), *deciding, _notes(card))

    def turn_to(self, subject: str | int) -> None:
        self._gate = str(subject)
        if not self._scored or self._scored.card.gate != subject:
            self._refuse("Scoring...")
        if self.frame.pulse:
            self.poll(self.frame.pulse, at_once=True)

    def allows(self, action: str) -> bool:
        if action.endswith("_gate"):
            return not self._run and len({*self._gates, self._gate} - {""}) > 1
        if action in ("history", "promote"):
            return not self._run and bool(self._scored or (action == "history" and self._gates))
        if action == "compare":
            return bool(self._scored and len(self._scored.card.candidates) > 1)
        return bool(self._scored) if action in ("rows", "export", "report") else super().allows(action)

    def do_next_gate(self, step: int = 1) -> None:
        place = self._gates.index(self._gate) if self._gate in self._gates else 0
        self.turn_to(self._gates[(place + step) % len(self._gates)])

    def do_previous_gate(self) -> None:
        self.do_next_gate(-1)

    def do_right(self, step: int = 1) -> None:
        self.main.shift(step)
        self.moved()

    def do_left(self) -> None:
        self.do_right(-1)

    def do_rows(self, against: str | None = None) -> None:
        if self._scored and (name := self.main.selected):
            self.frame.open(RowsScreen(self.frame, self._lane, self._scored.held, name, self._metric, against))

    def do_compare(self) -> None:
        if not self._scored or not (name := self.main.selected):
            return
        cards = self._scored.card.candidates
        others = sorted((other for other in cards if other != name), key=lambda other: other != cards[name].opponent)
        if len(others) == 1:
            self.do_rows(others[0])
        else:
            choices = [Choice(other, other, "its opponent" * (other == cards[name].opponent)) for other in others]
            self.frame.open(Picker(self.frame, f"Compare {name} with", choices, self.do_rows))

    def do_history(self) -> None:
        gate, metric = self._gate or self._gates[0], self._metric if self._scored else None
        self.frame.open(HistoryScreen(self.frame, gate, metric, partial(ScorecardsView, self.frame, gate)))

    def do_report(self) -> None:
        if self._scored:
            self.frame.open(Reader(self.frame, "Report", scorecard_document(self._scored.card, True)))

    def do_promote(self) -> None:
        if self._scored:
            open_form(self.frame, "promote", {"gate": self._scored.card.gate, "candidate": self.main.selected or ""})

    def do_export(self) -> None:
        if found := self._scored:
            path = self.frame.root / "scorecards" / f"{found.card.gate}-run-{found.run}.md"
            self.frame.writes.run(partial(_export, found.card, path), self._exported)

    def _exported(self, export: tuple[Path, str]) -> None:
        self.frame.copy_to_clipboard(export[1])
        self.frame.say(f"Saved {export[0].relative_to(self.frame.root)}, and sent it to the terminal's clipboard.")


def _export(card: Scorecard, path: Path) -> tuple[Path, str]:
    """A file that says something else may have been edited, so it stays."""
    markdown, stem, copies = to_markdown(scorecard_document(card, True)), path.stem, 1
    while path.exists() and path.read_bytes() != markdown.encode():
        path = path.with_stem(f"{stem}-{(copies := copies + 1)}")
    path.parent.mkdir(exist_ok=True)
    write_whole(path, markdown.encode())
    return path, markdown


def _notes(card: Scorecard) -> Document:
    notes = [f"{name}: {reason}." for name, entry in card.candidates.items() for reason in entry.reasons]
    return [Heading("Limitations"), Bullets(notes + card.limitations)] if notes or card.limitations else []
