"""The frame, and the Lab view."""

import contextlib
import os
import pty
import re
import select
import subprocess
import sys

from gatelab.backends.machine.cards import Card, card_lock
from gatelab.backends.machine.memory import GB, Memory
from gatelab.console.cli.main import cli
from gatelab.console.tui.keys import ACTIONS, manual
from gatelab.jobs.api import pulse
from gatelab.store.flocks import locked
from support import (
    GATELAB,
    KEYED,
    MODE,
    ROOT,
    ROWS,
    choice_suite,
    eventually,
    gate,
    last_text,
    probes,
    recorded,
    unlike,
)


def test_a_step_is_previewed_run_and_goes_stale_with_the_reason(lab, endpoint, console):
    endpoint.script = last_text
    lab.write("voice.md", "Be brief.")
    prompted = '[candidates.p]\nkind = "prompted"\nmodel = "hosted"\nsystem = "voice.md"'
    probes(lab, 4, endpoint.model(), prompted, gate(["p"], ["s.match >= 90%"]))

    @console
    async def _(user):
        await user.sees("g +gate +stale", "it has not run yet", "hosted has 4 to answer", "worker idle", "CPU|GPU")
        await user.press("r")
        await user.sees(r"\$ gatelab run g", "This locks g", "ask hosted +4")
        await user.press("n")
        assert not (lab.root / "gates.lock").exists()
        await user.does("R", "ask hosted +4")
        await user.does("\n", "g +gate +fresh", "Last verdicts: p pass")
        lab.write("voice.md", "Be very brief.")
        await user.sees("g +gate +stale", "voice.md changed")
        lab.edit("90%", "80%")
        await user.sees("invalid", "is locked in gates.lock")
        await user.does("L↓too strict\n", "gatelab lock g --amend 'too strict'", "Amended g")
        await user.does("\x1b", "g +gate +stale")

    assert len(endpoint.requests) == 4
    assert [(step["name"], step["state"]) for step in lab("status", "--json").json] == [("g", "stale")]


def test_the_editor_breaks_and_mends_the_lab_and_a_missing_one_is_named(replay, console, monkeypatch):
    monkeypatch.delenv("VISUAL", raising=False)
    monkeypatch.delenv("EDITOR", raising=False)

    @console
    async def _(user):
        monkeypatch.setattr(user.app, "suspend", contextlib.nullcontext)  # there is no terminal to hand over
        await user.sees("v85 +gate +stale +rule is in service")
        await user.does("e", r"\$EDITOR is not set")
        monkeypatch.setenv("EDITOR", "no-such-editor -w")
        await user.does("e", "no-such-editor -w, was not found")
        monkeypatch.setenv("EDITOR", "sed -i s/criteria/critera/")
        await user.does("e", r"\[gates.v85\]", "Did you mean", "before that error")
        await user.does("R", r"(?s)Run all.*\[gates.v85\]")
        await user.does("\n", "Not here, or not yet")
        await user.does("\x1b4", r"\[4 Models\]", r"\[gates.v85\]")
        await user.does("5", r"\[5 Data\]", r"\[gates.v85\]")
        monkeypatch.setenv("EDITOR", "sed -i s/critera/criteria/")
        await user.does("1e", "v85: stale")


def test_outside_a_lab_it_starts_one_from_a_file_and_a_refusal_keeps_what_was_typed(lab, console):
    lab.table("tickets.csv", [{"note": f"a ticket about {n}", "a": "xy"[n % 2], "b": "uv"[n % 2]} for n in range(40)])

    @console
    async def _(user):
        await user.sees("Start a lab", "your own file", "output-mode")
        await user.does("2", "That needs a lab")
        await user.does("\n↓mine\n", "Cannot tell which column", "gatelab init mine --from tickets.csv")
        await user.does("↓↓b\n", "the target is b", r"\[1 Lab\].* mine", "release +gate")

    assert 'target = "b"' in (lab.root / "mine/lab.toml").read_text()


def test_the_palette_has_every_action_and_command_and_help_lists_the_keys(replay, console):
    @console
    async def _(user):
        await user.does("?", "Keys", "Lock this gate")
        await user.does("q:", "Actions and commands")
        titles = [choice.title for choice in user.app.stack[-1].main.items]
        for name in cli.commands.keys() - {"review", "completion", "schema", "worker"}:
            assert any(title.startswith(f"{name}: ") for title in titles)
        for view in ("Lab", "Jobs", "Scorecards", "Models", "Data"):
            assert all(any(title.endswith(action.title) for title in titles) for action in ACTIONS[view])
        await user.does("pause the queue\n", r"\[2 Jobs\]", "worker PAUSED")
        await user.does(":gate\nv8\n", "no gate named 'v8'", "Ended with status 2")
        await user.does("\x1b\t", r"\$ gatelab gate v85")


def test_the_manual_lists_every_key_and_no_key_has_two_meanings():
    assert (ROOT / "docs/console.md").read_text().endswith(manual()), "`just keys` prints what it must end in"
    for actions in ACTIONS.values():
        keys = [key for action in actions for key in action.keys.split()]
        assert len(keys) == len(set(keys))


def test_the_first_paint_imports_nothing_of_a_lab():
    program = "import sys, gatelab.console.cli.main, gatelab.console.tui.app; print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True, check=True).stdout
    assert [name for name in loaded.split() if name.startswith(("gatelab.jobs", "pydantic", "numpy"))] == []


def test_two_consoles_share_a_queue_and_a_dropped_line_stops_no_job(lab, endpoint, console):
    endpoint.script = lambda body: eventually((lab.root / "go").exists) and last_text(body)
    probes(lab, 2, endpoint.model(), gate(["hosted"], ["s.match >= 90%"]))
    ours, theirs = pty.openpty()
    environment = os.environ | {"NO_COLOR": "1", "TERM": "xterm", "COLUMNS": "80", "LINES": "24"}
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    other = subprocess.Popen(["setsid", "--ctty", GATELAB], cwd=lab.root, env=environment, **streams)
    os.close(theirs)
    drawn = bytearray()

    def shows(words):
        while select.select([ours], [], [], 0)[0]:
            drawn.extend(os.read(ours, 1 << 16))
        return words in drawn

    @console
    async def _(user):
        await user.until(lambda: shows(b"it has not run yet"))
        os.write(ours, b"R")
        await user.until(lambda: shows(b"This locks g"))
        os.write(ours, b"y")
        await user.until(lambda: shows(b"Queued 1 job"))
        await user.sees("g +gate +running")
        os.close(ours)
        await user.until(lambda: other.poll() is not None)
        (lab.root / "go").touch()
        await user.sees("g +gate +fresh", "hosted pass")

    assert not re.search(rb"\x1b\[([\d;]*;)?[349][0-8][;m]", drawn)


def test_a_gpus_memory_and_its_holder_stay_in_view(replay, console, monkeypatch):
    monkeypatch.setattr(pulse, "gpus", lambda: [Card("GPU-a", "A card", bf16=True)])
    monkeypatch.setattr(pulse, "memory_of", lambda card: Memory(80 * GB, 20 * GB, unified=False))
    monkeypatch.setattr(pulse, "holders", lambda card: {os.getpid(): 59 * GB, os.getppid(): GB})

    @console
    async def _(user):
        await user.does("?", "Keys", rf"GPU 60\.0/80 GB: \S+ \(pid {os.getpid()}\)")
        with locked(card_lock("GPU-a")):
            card_lock("GPU-a").write_text(f"job 7 (train t) of {replay.root}")
            await user.sees(r"GB: job 7 \(train t\) +\n")


def test_a_failed_step_opens_its_job_and_what_follows_it_is_stale(lab, console):
    lab.table("rows.csv", [{"input": unlike(n), "target": "exact", "said": "exact"} for n in range(3)])
    lab.write("f.py", "raise ImportError('no [router] here')\ndef f(text): ...")
    function = '[candidates.f]\nkind = "python"\nfunction = "f.py:f"'
    ledger = '[labels.ledger]\ndata = "rows"\nchoice = "mode"\nsources = ["f", "said"]'
    lab.declare(
        ROWS, MODE, function, recorded("said"), ledger, choice_suite("ledger"), gate(["said"], ["s.accuracy > 0"])
    )
    lab("run", status=None)

    @console
    async def _(user):
        await user.sees("ledger +ledger +failed", "g +gate +stale +ledger")
        await user.does("\n", r"\[2 Jobs\]", r"> 1 +label f +failed", r"no \[router\] here")
        lab.write("f.py", "def f(text): return 'exact'")
        await user.does("1", "ledger +ledger +stale", "f.py changed")


def test_a_wide_terminal_cuts_no_name_that_a_narrow_one_must(lab, console):
    lab.table("rows.csv", [{"input": "Why?", "target": "Because", "said": "Because"}])
    name = "a_gate_whose_name_is_too_long_for_80"
    lab.declare(ROWS, KEYED, recorded("said"), gate(["said"], ["s.match >= 50%"]).replace("gates.g", f"gates.{name}"))
    for size, shown in (((80, 24), "a_gate_whose_name_is_to…"), ((160, 48), name)):
        console(lambda user, shown=shown: user.sees(f"> {shown} +gate +stale"), size=size)


def test_keys_that_were_typed_after_quitting_do_nothing(replay, console):
    @console
    async def _(user):
        await user.sees("v85")
        await user.types("q3")
        assert (user.app.return_code, user.app.view) == (0, "Lab")
