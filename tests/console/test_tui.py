import asyncio
import threading
import time

from gatelab.console.tui.app import Console
from gatelab.jobs.api.workspace import Workspace
from support import gate, last_text, probes


def drive(lab, script):
    async def run():
        app = Console(Workspace(lab.root))
        async with app.run_test(size=(80, 24), notifications=True) as pilot:

            async def shows(words):
                deadline = time.monotonic() + 30
                while words not in (
                    screen := "\n".join(strip.text for strip in app.screen._compositor.render_strips())
                ):
                    assert time.monotonic() < deadline, screen
                    await pilot.pause(0.05)

            await script(pilot, shows)

    asyncio.run(run())


def test_run_watch_cancel_retry_and_see_the_scorecard_fill_in(lab, endpoint):
    probes(lab, 10, endpoint.model(extra="concurrency = 1"), gate(["hosted"], ["s.match >= 90%"]))
    go_on = threading.Event()

    def script(body):
        if len(endpoint.requests) > 4:
            go_on.wait(60)
        return last_text(body)

    endpoint.script = script

    async def session(pilot, shows):
        await shows("No jobs yet")
        await pilot.press("r")
        await shows("Answers missing: 10.")
        await shows("/10")
        await pilot.press("2")
        await shows("pending, 6 rows")
        await shows("(provisional)")
        await pilot.press("1", "c")
        await shows("Cancel job 1 (ask hosted)?")
        await pilot.press("y")
        await shows("cancelled")
        go_on.set()
        await pilot.press("t")
        await shows("Answers missing: 6.")
        await pilot.press("2")
        await shows("In this gate, hosted passed.")

    drive(lab, session)


def test_a_log_is_shown_as_text_and_a_bad_lab_as_a_message(lab):
    lab.write("f.py", "def f(text):\n    print('[/x] \\x1b[31m[bold]plain')\n    return text\n")
    probes(lab, 1, '[candidates.f]\nkind = "python"\nfunction = "f.py:f"', gate(["f"], ["s.match >= 90%"]))
    lab("run")
    lab.edit("criteria", "critera")

    async def session(pilot, shows):
        await shows("[/x] [bold]plain")
        await pilot.press("r")
        await shows("[gates.g]")

    drive(lab, session)
