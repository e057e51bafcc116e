"""Each piece of work: how gatelab does it, how each peer does, and whether their results agree."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import workloads
from serving import instant_endpoint, serving
from timing import Lab, Timed, peer

from gatelab.backends.machine.cards import CPU, best_dtype, usable_cards
from gatelab.backends.protocol import Request
from gatelab.jobs.api.workspace import Workspace
from gatelab.jobs.candidates.judging import fenced
from gatelab.jobs.plan.goals import pursue
from gatelab.jobs.scoring.contest import contest
from gatelab.jobs.scoring.judges import GRADES
from gatelab.jobs.scoring.suites import Sitting
from gatelab.store.db.runs import latest_run

SMALL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ENCODER = "answerdotai/ModernBERT-base"
# A GPU gets more rows, and its peers larger batches.
ON_GPU = usable_cards()[0].id != CPU


class Given(NamedTuple):
    seed: int
    model: str
    """The language model of the races in process."""


@dataclass
class Race:
    title: str
    must: float
    goal: float
    ours: Callable[[], Timed]
    theirs: dict[str, Callable[[], Timed]]
    """Each peer in each of the settings that could be its best."""
    compare: Callable[[Any, Any], tuple[bool, str]]
    """Says whether the results agree, and how closely."""
    whole: bool = False
    """Whether start-up counts."""
    memory: bool = False


def _on_this_machine(weights: str) -> dict[str, str]:
    device, kernel = "cuda" if ON_GPU else "cpu", find_spec("gatelab.backends.local.lora.attention")
    return {"weights": weights, "dtype": best_dtype(), "device": device, "gatelabs_attention": kernel.origin}


def _tried(name: str, script: str, job: dict[str, Any], *settings: dict[str, Any]) -> dict[str, Callable[[], Timed]]:
    return {
        f"{name}, {', '.join(f'{key} {value}' for key, value in each.items())}": partial(
            peer, script, job | {"settings": each}
        )
        for each in settings
    }


def _gate(suite: dict[str, Any], criterion: str, *candidates: str) -> dict[str, Any]:
    gate = {"candidates": candidates, "suites": ["s"], "criteria": [criterion]}
    return {"suites": {"s": {"data": "rows", **suite}}, "gates": {"g": gate}}


def _sittings(lab: Lab) -> list[Sitting]:
    workspace = Workspace(lab.root)
    held = contest(workspace.experiment(latest_run(workspace.db, "g")), "g")
    return [entrant.sittings["s"] for entrant in held.entrants.values()]


def _requests(lab: Lab) -> list[Request]:
    """Return just what gatelab would ask."""
    workspace = Workspace(lab.root)
    pursue(experiment := workspace.draft(workspace.freeze(["g"])), ["g"])
    return [request for work in experiment.book.missing.values() for request in work.requests.values()]


def _choice_suite(
    scratch: Path, model: dict[str, str], rows: workloads.Rows, described: bool = False
) -> tuple[Callable[[], Timed], dict[str, Any]]:
    """The options are explained once in the system prompt, or `described` in each order's list."""
    choice = {"question": workloads.QUESTION, "options": workloads.OPTIONS if described else list(workloads.OPTIONS)}
    candidate = {"kind": "prompted", "model": "m", "system": [] if described else ["instructions.md"]}
    tables = {"models": {"m": model}, "choices": {"mode": choice}, "candidates": {"c": candidate}}
    tables |= _gate({"kind": "choice", "choice": "mode"}, "s.accuracy >= 0%", "c")
    new_lab = partial(Lab, scratch, tables, rows, {"instructions.md": workloads.INSTRUCTIONS})

    def ours() -> Timed:
        timed = (lab := new_lab()).run("run")
        return replace(
            timed, result=[answer for of_row in zip(*_sittings(lab)[0].answers, strict=True) for answer in of_row]
        )

    # A row's orders together, which is best for a server's cache.
    asked = _requests(new_lab())
    requests = [
        {"messages": request.messages(), "target": row["target"]}
        for at, row in enumerate(rows)
        for request in asked[at :: len(rows)]
    ]
    return ours, {"kind": "choices", "requests": requests, "options": list(workloads.OPTIONS)}


@contextmanager
def choices(scratch: Path, given: Given, described: bool = False) -> Iterator[Race]:
    weights = workloads.fetched(given.model)
    ours, job = _choice_suite(
        scratch,
        {"backend": "transformers", "weights": given.model},
        workloads.requests(540 if ON_GPU else 60, given.seed),
        described,
    )

    def compare(own: list[Any], theirs: list[dict[str, float]]) -> tuple[bool, str]:
        pairs = list(zip(own, theirs, strict=True))
        gap = fmean(
            abs(answer.probabilities[name] - share) for answer, shares in pairs for name, share in shares.items()
        )
        same = fmean(answer.value == max(shares, key=shares.__getitem__) for answer, shares in pairs)
        return gap < 0.02 and same > 0.9, f"{same:.0%} of the answers are the same; probabilities differ by {gap:.3f}"

    job |= _on_this_machine(weights)
    kernels = [*product(("sdpa", "eager"), (4, 16)), ("causal_in_blocks", 4)]
    kernels = [("sdpa", 64), ("sdpa", 256)] if ON_GPU else kernels
    settings = [{"attn_implementation": kernel, "batch_size": size} for kernel, size in kernels]
    theirs = _tried("lm-eval", "lm_eval", job, *settings)
    title = f"A choice suite in all six orders, in process{', with no instructions to share' * described}"
    yield Race(title, 4, 7, ours, theirs, compare)


@contextmanager
def probing(scratch: Path, count: int) -> Iterator[tuple[Callable[[], Lab], dict[str, Any]]]:
    with instant_endpoint() as url:
        tables = {"models": {"m": {"backend": "openai", "url": url, "name": "instant", "concurrency": 32}}}
        tables |= _gate({"kind": "keyed"}, "s.match >= 100%", "m")
        rows = workloads.probes(count)
        yield partial(Lab, scratch, tables, rows), {"kind": "probes", "url": url, "rows": rows}


@contextmanager
def probes(scratch: Path, _given: Given) -> Iterator[Race]:
    def compare(report: dict[str, Any], theirs: float) -> tuple[bool, str]:
        matched = report["gates"]["g"]["candidates"]["m"]["counts"]["s"]["match"]
        return matched == theirs, f"{matched:,} and {theirs:,.0f} answers match"

    with probing(scratch, 2000) as (lab, job):
        theirs = _tried("lm-eval", "lm_eval", job, {"num_concurrent": 32}, {"num_concurrent": 256})
        theirs |= _tried("Inspect", "inspect", job, {"connections": 32})
        title = "2,000 probes on an endpoint that answers at once"
        yield Race(title, 10, 20, lambda: lab().run("run", loads_models=False), theirs, compare, whole=True)


@contextmanager
def lora(scratch: Path, given: Given) -> Iterator[Race]:
    rows, recipe = (
        workloads.assessments(64 if ON_GPU else 16, given.seed),
        {"rank": 32, "epochs": 2, "batch_size": 4, "learning_rate": 2e-4},
    )

    def ours() -> Timed:
        timed = Lab(
            scratch, {"train": {"t": {"kind": "lora", "base": given.model, "data": "rows", **recipe}}}, rows
        ).run("run")
        report = timed.result["train"]["t"]["lora"]
        return replace(timed, result=report["loss_by_epoch"][-1], memory=report["memory_peak"])

    def compare(own: float, theirs: float) -> tuple[bool, str]:
        return abs(own / theirs - 1) < 0.05, f"the last epoch's loss is {own:.3f} against {theirs:.3f}"

    job = {"rows": rows, **recipe, **_on_this_machine(workloads.fetched(given.model))}
    kernels = [("sdpa", 1), ("sdpa", 4), ("eager", 1), ("causal_in_blocks", 1)]
    kernels = [("sdpa", 4), ("eager", 4)] if ON_GPU else kernels
    settings = [{"attention": kernel, "rows_a_pass": size} for kernel, size in kernels]
    title = "LoRA with long evidence and short completions"
    yield Race(title, 2, 3, ours, _tried("TRL", "trl", job, *settings), compare, memory=True)


@contextmanager
def encoder(scratch: Path, given: Given) -> Iterator[Race]:
    rows = [
        row | {"split": "train" if at < 384 else "dev"} for at, row in enumerate(workloads.requests(540, given.seed))
    ]
    recipe = {"top_layers": 6, "epochs": 4, "batch_size": 16, "learning_rate": 2e-4}
    training = {"kind": "encoder", "base": ENCODER, "data": "rows:train", "choice": "mode", **recipe}
    tables = {
        "choices": {"mode": {"question": workloads.QUESTION, "options": workloads.OPTIONS}},
        "train": {"t": training},
    }
    tables |= _gate({"kind": "choice", "choice": "mode", "data": "rows:dev"}, "s.accuracy >= 0%", "t")

    def ours() -> Timed:
        timed = (lab := Lab(scratch, tables, rows)).run("train", "t")
        card = lab.run("gate", "g", loads_models=False).result["candidates"]["t"]
        shutil.rmtree(lab.root / ".gatelab/artifacts")
        return replace(timed, result=card["metrics"]["s.accuracy"]["value"])

    def compare(own: float, theirs: float) -> tuple[bool, str]:
        # About one standard error of the difference, on 156 rows.
        return own > theirs - 0.04, f"dev accuracy is {own:.1%} against {theirs:.1%}"

    job = {"rows": rows, "options": list(workloads.OPTIONS), **recipe, **_on_this_machine(workloads.fetched(ENCODER))}
    theirs = _tried("Trainer", "trainer", job, {"attention": "sdpa"}, {"attention": "eager"})
    yield Race("Top-6 encoder training", 2, 3, ours, theirs, compare)


@contextmanager
def server(scratch: Path, given: Given) -> Iterator[Race]:
    if not (program := shutil.which("llama-server")):
        raise SystemExit("This needs llama-server on PATH. `gatelab doctor` says how to install it.")
    rows, model = workloads.requests(40, given.seed), {"backend": "llama-server", "weights": SMALL, "quantize": "Q8_0"}
    tables = {"models": {"m": model}} | _gate({"kind": "keyed", "max_tokens": 1}, "s.match >= 0%", "m")
    (converting := Lab(scratch, tables, rows[:1])).run("run")
    gguf = min(converting.root.glob(".gatelab/artifacts/*/*.gguf"), key=lambda file: file.stat().st_size)
    ours, job = _choice_suite(scratch, {"backend": "llama-server", "weights": str(gguf)}, rows)

    def inspect(slots: int, connections: int) -> Timed:
        with serving(
            [program, "--model", gguf, "--parallel", str(slots), "--ctx-size", str(4096 * slots), "--cache-ram", "0"]
        ) as url:
            return peer("inspect", job | {"url": url, "settings": {"connections": connections}})

    def compare(own: list[Any], theirs: list[str]) -> tuple[bool, str]:
        same = fmean(answer.value == text for answer, text in zip(own, theirs, strict=True))
        return same > 0.9, f"{same:.0%} of the answers are the same"

    theirs = {f"Inspect, slots {n}, connections {c}": partial(inspect, n, c) for n, c in ((1, 2), (4, 4))}
    yield Race("A choice suite in all orders on one llama-server", 1.2, 2, ours, theirs, compare)


@contextmanager
def judged(scratch: Path, given: Given) -> Iterator[Race]:
    from transformers import AutoTokenizer

    weights, rows, most = workloads.fetched(given.model), workloads.questions(16, given.seed), 48
    manners = {"brief": "Answer in one sentence.", "blunt": "Be blunt and brief.", "kind": "Be kind and brief."}
    candidates = {name: {"kind": "prompted", "model": "m", "system": ["notes.md", f"{name}.md"]} for name in manners}
    tables = {"models": {"m": {"backend": "transformers", "weights": given.model}}, "candidates": candidates}
    tables |= _gate({"kind": "keyed", "judge": "m", "reasoning": False, "max_tokens": most}, "s.match >= 0%", *manners)

    blocks = manners | {"notes": workloads.long_system_prompt()}
    new_lab = partial(Lab, scratch, tables, rows, {f"{name}.md": text for name, text in blocks.items()})

    def ours() -> Timed:
        timed = (lab := new_lab()).run("run")
        marked = [pair for each in _sittings(lab) for pair in zip(each.answers[0], each.marks, strict=True)]
        return replace(timed, result=[(answer.written, mark.value) for answer, mark in marked])

    def compare(own: list[tuple[str, str]], theirs: list[list[str]]) -> tuple[bool, str]:
        """In bf16 a greedy text can part from its twin at a close call, so only like answers' grades are compared."""
        alike = [(mine, other) for mine, other in zip(own, theirs, strict=True) if mine[0] == other[0]]
        same = sum(mine[1] == other[1] or mine[1] == "looped" for mine, other in alike)
        found = f"{len(alike)} of {len(own)} answers are the same to the letter, and {same} of those get the same grade"
        return len(alike) >= len(own) / 2 and same >= 0.9 * len(alike), found

    asked = _requests(new_lab())
    writing = [request for request in asked if not request.frame.options]
    requests = [
        {"messages": request.messages(), "target": row["target"]}
        for request, row in zip(writing, rows * 3, strict=True)
    ]
    case, parts = next(request for request in asked if request.frame.options), ("prompt", "key", "answer")
    material = fenced({part: f"{{{part}}}" for part in parts})
    material = material.replace(material.partition(".")[0].rpartition(" ")[2], "{code}")
    judge = case._replace(text=material + case.text[case.text.rindex(">") + 1 :]).messages()
    tokenizer = AutoTokenizer.from_pretrained(weights)
    grades = {tokenizer.tokenize(grade)[0]: grade for grade in GRADES}
    job = {"kind": "judged", "requests": requests, "judge": judge, "grades": grades, "max_tokens": most}
    settings = [{"connections": n} for n in ((16, 48) if ON_GPU else (4, 8, 16))]
    theirs = _tried("Inspect", "inspect", job | _on_this_machine(weights), *settings)
    yield Race("A judged gate: three candidates, one model, a long system prompt", 2, 3, ours, theirs, compare)


RACES = {race.__name__: race for race in (choices, probes, lora, encoder, server, judged)}
RACES["described"] = partial(choices, described=True)
