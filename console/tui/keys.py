"""Every key. The footer, the help, the palette and the manual's tables are all made from these."""

from typing import NamedTuple

from gatelab.console.exports.document import Document, Heading, Table
from gatelab.console.exports.markdown import to_markdown


class Action(NamedTuple):
    name: str
    """It calls the method `do_NAME` of its pane, or else of the console."""
    keys: str
    title: str
    hint: str = ""
    """Its word in the footer, if it is shown there."""

    @property
    def shown_keys(self) -> list[str]:
        return [_SPELLINGS.get(key, key) for key in self.keys.split()]


_SPELLINGS = {"escape": "Esc", "pageup": "PgUp", "pagedown": "PgDn", "ctrl+p": "Ctrl-P", "ctrl+c": "Ctrl-C"}
_SPELLINGS |= {key: key.title() for key in ("enter", "tab", "up", "down", "left", "right", "home", "end", "space")}

VIEWS = ("Lab", "Jobs", "Scorecards", "Models", "Data")
ANYWHERE, MOVING = "Anywhere", "Moving"
ACTIONS: dict[str, list[Action]] = {
    ANYWHERE: [
        Action("show", "1 2 3 4 5", f"Go to {', '.join(VIEWS[:-1])} or {VIEWS[-1]}"),
        Action("run_all", "R", "Run all that is stale, after a preview"),
        Action("edit", "e", "Edit lab.toml in $VISUAL or $EDITOR"),
        Action("palette", ": ctrl+p", "Find any action or command"),
        Action("help", "?", "List the keys"),
        Action("back", "escape", "Go back, or clear the filter"),
        Action("leave", "q", "Go back; from a view, quit"),
        Action("quit", "ctrl+c", "Quit. The jobs go on"),
    ],
    MOVING: [
        Action("down", "j down", "Down"),
        Action("up", "k up", "Up"),
        Action("page_down", "space pagedown", "A page down"),
        Action("page_up", "pageup", "A page up"),
        Action("start", "g home", "To the start"),
        Action("end", "G end", "To the end; a log then follows"),
        Action("detail_down", "J", "Scroll the details down"),
        Action("detail_up", "K", "Scroll the details up"),
        Action("filter", "/", "Filter a list"),
    ],
    "Lab": [
        Action("run", "r", "Run this step and what it needs, after a preview", "run"),
        Action("run_all", "R", "Run all that is stale, after a preview", "run all"),
        Action("open", "enter", "Open this step's job or result", "open"),
        Action("edit", "e", "Edit lab.toml in $VISUAL or $EDITOR", "edit"),
        Action("run_fresh", "f", "Run this step afresh: ask endpoints and time benches again"),
        Action("lock", "L", "Lock this gate, or amend its lock", "lock"),
        Action("export", "x", "Export this ledger, family or trained result"),
    ],
    "Jobs": [
        Action("log", "enter l", "Open the log", "log"),
        Action("cancel", "c", "Cancel this job", "cancel"),
        Action("retry", "t", "Retry this job", "retry"),
        Action("front", "f", "Move this job to the front", "front"),
        Action("pause", "p", "Pause the queue, or resume it", "pause/resume"),
        Action("filter", "/", "Filter the jobs", "filter"),
    ],
    "Log": [
        Action("search", "/", "Search, whatever the letter case", "search"),
        Action("next", "n", "The next match", "next"),
        Action("previous", "N", "The previous match", "previous"),
        Action("end", "G", "Follow the end", "follow"),
        Action("attempt", "a", "The attempt before", "attempt"),
        Action("copy", "y", "Copy the log's path", "path"),
    ],
    "Scorecards": [
        Action("rows", "enter", "Open the rows behind this figure", "rows"),
        Action("right", "l right", "The next metric"),
        Action("left", "h left", "The previous metric"),
        Action("compare", "c", "Compare this candidate with another, where they differ", "compare"),
        Action("history", "H", "The gate's history across runs", "history"),
        Action("export", "y", "Export the scorecard as markdown, and copy it", "export"),
        Action("next_gate", "] tab", "The next gate", "gate"),
        Action("previous_gate", "[", "The previous gate"),
        Action("report", "v", "Read the whole report", "report"),
        Action("promote", "p", "Promote this candidate, or roll back", "promote"),
    ],
    "Rows": [
        Action("read", "enter", "Read this row on a page of its own", "read"),
        Action("outcome", "o", "Show one outcome, or cell of the confusion matrix", "outcome"),
        Action("matrix", "m", "Read the confusion matrix on a page of its own"),
        Action("order", "]", "The next order of the options", "order"),
        Action("filter", "/", "Filter the rows", "filter"),
        Action("copy", "y", "Copy this row, whole", "copy"),
    ],
    "History": [Action("open", "enter", "Open this run's scorecard", "open")],
    "Models": [
        Action("serve", "s", "Switch to serving this", "serve"),
        Action("prompt", "a enter", "Try the served model", "try"),
        Action("bench", "b", "Run the benches, after a preview", "bench"),
        Action("stop", "x", "Stop serving", "stop"),
        Action("log", "l", "Open the log of what is served", "log"),
        Action("serve_with", "S", "Serve this on another port, or with other options"),
    ],
    "Prompt box": [
        Action("accept", "enter", "Send the prompt", "send"),
        Action("page_up", "up pageup", "Scroll up", "scroll"),
        Action("page_down", "down pagedown", "Scroll down"),
    ],
    "Data": [
        Action("review", "enter", "Review: settle disputes, read a family's sample, or do the blind read", "review"),
        Action("audit", "a", "Audit a sample of the rows that were let in", "audit"),
        Action("again", "A", "Look again at the pairs of this family that were rejected"),
        Action("label", "l", "Label this ledger's rows, as one of its people", "label"),
        Action("run", "r", "Run this, after a preview", "run"),
        Action("export", "x", "Export these rows", "export"),
    ],
    "Review": [
        Action("answer", "1 2 3 4 5 6 7 8 9", "Give that answer. It is saved at once", "answer"),
        Action("find", "/", "Find an option by name, where there are more than nine", "find"),
        Action("none", "n", "No option fits", "none fits"),
        Action("skip", "s", "Skip this row", "skip"),
        Action("undo", "u", "Take back the last answer or skip", "undo"),
    ],
    "Start": [Action("choose", "enter", "Start a lab from this", "start")],
    "Question": [Action("yes", "y enter", "Yes", "yes"), Action("back", "n", "No", "no")],
    "Form": [
        Action("accept", "enter", "Go ahead", "go"),
        Action("down", "down", "The next field or choice", "next"),
        Action("up", "up", "The previous one"),
        Action("suggest", "tab", "Fill in the next possible value", "fill in"),
    ],
}


def key_reference(*places: str, level: int = 2) -> Document:
    document: Document = []
    for place in places:
        rows = [[" ".join(action.shown_keys), action.title] for action in ACTIONS[place]]
        document += [Heading(place, level), Table(["Key", "Does"], rows, key_columns=2)]
    return document


def manual() -> str:
    return to_markdown(key_reference(*ACTIONS, level=3))
