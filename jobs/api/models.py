"""The lab's models: what can be served, how fast each is, and a word with the one that is served."""

import json
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from http.client import HTTPConnection, HTTPException
from typing import Any
from urllib.parse import urlsplit

from gatelab.backends.servers.history import starts as starts
from gatelab.jobs.api.errands import rows_from_texts
from gatelab.jobs.api.serving import served
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.scoring.contest import contest
from gatelab.store.db.jobs import active_jobs, curve_of
from gatelab.store.errors import LabError, WorkError
from gatelab.store.lab.candidates import Person, Recorded
from gatelab.store.lab.references import closure, names_for
from gatelab.store.lab.schema import Lab

_PATIENCE = 600


@dataclass
class Servable:
    name: str
    kind: str
    source: str


def servable(lab: Lab) -> list[Servable]:
    tables, found = lab.tables(), []
    for name in dict.fromkeys([*lab.models, *names_for(lab, "candidate")]):
        if not any(isinstance(tables[part], Recorded | Person) for part in _members(lab, name)):
            keys = tables[name].model_dump()
            sources = [
                keys.get(key) for key in ("weights", "url", "model", "base", "function", "path", "table", "quantize")
            ]
            source = ", ".join(filter(None, [*sources, *keys.get("of", ())]))
            found.append(Servable(name, keys.get("backend") or keys["kind"], source))
    return found + [Servable(name, "gate", "what is in service there") for name in lab.gates]


def _members(lab: Lab, name: str) -> set[str]:
    """A trained result needs nothing of those who labelled its rows."""
    return closure(lab.only({*lab.candidates, *lab.models}), [name])


@dataclass
class Speed:
    """One model's decode speed on one bench, in each repeat so far."""

    bench: str
    model: str
    repeats: int
    rates: list[float]
    subject: str
    """Of the job that times it."""
    live: bool = False


def speeds(workspace: Workspace) -> list[Speed]:
    lab = workspace.lab
    names = [*lab.benches, *(name for name, gate in lab.gates.items() if gate.benches)]
    experiment = workspace.draft(workspace.freeze(names))
    timed = {(bench, model): each for bench in lab.benches for model, each in experiment.bench(bench).items()}
    for gate in names[len(lab.benches) :]:
        for entrant in contest(experiment, gate).entrants.values():
            timed |= {(bench, each.model.name): each for bench, each in entrant.timed.items()}
    return [
        Speed(bench, model, lab.benches[bench].repeats, each.figures["decode_tok_s"], each.model.setup)
        for (bench, model), each in timed.items()
    ]


def with_live_rates(workspace: Workspace, stored: list[Speed]) -> list[Speed]:
    """Show what running jobs have timed so far. This is quick, and `speeds` is not."""
    running = [job for job in active_jobs(workspace.db) if job.state == "running"]
    live = {job.subject: curve_of(workspace.db, job.id, "tok/s") for job in running}
    # A job takes a model's benches in turn, so its curve is of the first that has no result.
    shown = {speed.subject: speed for speed in sorted(stored, key=lambda speed: bool(speed.rates))[::-1]}
    return [
        replace(speed, rates=live[speed.subject], live=True)
        if live.get(speed.subject) and shown[speed.subject] is speed
        else speed
        for speed in stored
    ]


def prompt_served(workspace: Workspace, text: str, hear: Callable[[str], None]) -> None:
    """Ask through the port, as any client would, and pass the answer on as it comes. Nothing is stored."""
    (row,) = rows_from_texts(workspace, [text])
    if not (current := served()):
        raise LabError("Nothing is served. Serve a model or a candidate first.")
    address = urlsplit(current.url)
    body = {"model": current.name, "messages": [{"role": "user", "content": row.input}], "stream": True}
    try:
        with closing(HTTPConnection(address.netloc, timeout=_PATIENCE)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", f"{address.path}/chat/completions", json.dumps(body), headers)
            response = connection.getresponse()
            if "event-stream" not in response.getheader("Content-Type", ""):
                hear(_spoken(json.load(response)))
            for line in response:
                if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
                    hear(_spoken(json.loads(data)))
    except (OSError, HTTPException, ValueError) as error:
        raise WorkError(f"{current.name} did not answer: {error}. `gatelab logs --served` has its log.") from None


def _spoken(chunk: dict[str, Any]) -> str:
    if error := chunk.get("error"):
        raise WorkError(str(error.get("message", error) if isinstance(error, dict) else error))
    choice: dict[str, Any] = next(iter(chunk.get("choices") or ()), {})
    said = choice.get("delta") or choice.get("message") or {}
    text = "".join(said.get(part) or "" for part in ("reasoning", "reasoning_content", "content"))
    if shares := choice.get("probabilities"):
        likeliest = sorted(shares, key=shares.get, reverse=True)[:5]
        return f"{text or '(abstains)'}\n{', '.join(f'{option} {shares[option]:.1%}' for option in likeliest)}"
    return text
