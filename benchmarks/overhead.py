"""Times gatelab's own overhead, through the command: probes on an endpoint that answers at once, then a rerun."""

import argparse
import asyncio
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from aiohttp import web

LAB = """\
[data.questions]
path = "probes.jsonl"

[models.instant]
backend = "openai"
url = "http://127.0.0.1:{port}/v1"
name = "instant"

[suites.probes]
kind = "keyed"
data = "questions"

[gates.overhead]
candidates = ["instant"]
suites = ["probes"]
criteria = ["probes.match >= 100%"]
"""
REPLY = json.dumps({"choices": [{"message": {"content": "yes"}, "finish_reason": "stop"}]})


async def answer(request: web.Request) -> web.Response:
    await request.read()
    return web.json_response(text=REPLY)


async def timed_gate(lab: Path) -> float:
    started = time.perf_counter()
    command = [str(Path(sys.executable).with_name("gatelab")), "gate", "overhead"]
    await asyncio.to_thread(subprocess.run, command, cwd=lab, check=True, capture_output=True)
    return time.perf_counter() - started


async def main(probes: int, repeats: int) -> None:
    application = web.Application()
    application.router.add_post("/v1/chat/completions", answer)
    runner = web.AppRunner(application)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    seconds: dict[str, list[float]] = {"first run": [], "rerun": []}
    for _ in range(repeats):
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            lab = Path(folder)
            rows = (json.dumps({"input": f"Is {number} a number?", "target": "yes"}) for number in range(probes))
            (lab / "probes.jsonl").write_text("\n".join(rows))
            (lab / "lab.toml").write_text(LAB.format(port=runner.addresses[0][1]))
            for taken in seconds.values():
                taken.append(await timed_gate(lab))
    await runner.cleanup()
    for name, taken in seconds.items():
        print(
            f"{probes:,} probes, {name}: median {statistics.median(taken):.2f} s ({min(taken):.2f} to {max(taken):.2f})"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--probes", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    asyncio.run(main(**vars(parser.parse_args())))
