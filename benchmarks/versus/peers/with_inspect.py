"""Inspect: probes on an endpoint, a choice suite on a server, or a judged suite in process."""

import hashlib
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import inspect_ai
from handover import perform
from inspect_ai.dataset import Sample
from inspect_ai.model import GenerateConfig, Model, get_model
from inspect_ai.scorer import exact


def evaluated(model: Model, requests: list[dict[str, Any]], connections: int, **config: Any) -> list[Any]:
    dataset = [Sample(input=each["messages"], target=each.get("target", "")) for each in requests]
    task = inspect_ai.Task(dataset, scorer=exact(), config=GenerateConfig(max_connections=connections, **config))
    # The settings that its manual gives for large runs.
    (log,) = inspect_ai.eval(task, model, display="none", log_realtime=False, log_buffer=len(dataset))
    assert log.status == "success", log.error
    return sorted(log.samples, key=lambda sample: sample.id)


def endpoint(job: SimpleNamespace) -> Model:
    return get_model("openai-api/local/instant", base_url=job.url, api_key="none")


def probes(job: SimpleNamespace) -> Callable[[], object]:
    requests = [{"messages": row["input"], "target": row["target"]} for row in job.rows]
    return lambda: sum(s.scores["exact"].value == "C" for s in evaluated(endpoint(job), requests, **job.settings))


def choices(job: SimpleNamespace) -> Callable[[], object]:
    grammar = "root ::= " + " | ".join(map(json.dumps, job.options))
    # As in gatelab, it stops once the rest is forced.
    config = {"temperature": 0, "max_tokens": 1, "extra_body": {"grammar": grammar}, **job.settings}
    model = endpoint(job)
    return lambda: [
        next(option for option in job.options if option.startswith(sample.output.completion))
        for sample in evaluated(model, job.requests, **config)
    ]


def judged(job: SimpleNamespace) -> Callable[[], object]:
    model = get_model("hf/local", model_path=job.weights, dtype=job.dtype, device=job.device, do_sample=False)

    def before_the_judge(request: dict[str, Any], answer: str) -> dict[str, Any]:
        parts = {"prompt": request["messages"][-1]["content"], "key": request["target"], "answer": answer}
        texts = json.dumps([sorted(parts.values())], separators=(",", ":"), ensure_ascii=False)
        values = parts | {"code": hashlib.sha256(texts.encode()).hexdigest()[:8]}
        return {"messages": [each | {"content": each["content"].format(**values)} for each in job.judge]}

    def grade(sample: Any) -> str:
        likeliest = (each.token for each in sample.output.choices[0].logprobs.content[0].top_logprobs)
        return next((job.grades[token] for token in likeliest if token in job.grades), "")

    def work() -> object:
        outputs = [s.output for s in evaluated(model, job.requests, max_tokens=job.max_tokens, **job.settings)]
        answers = [output.completion.strip() for output in outputs]
        # As in gatelab, an answer that was cut off is not judged.
        whole = [at for at, output in enumerate(outputs) if output.stop_reason == "stop"]
        cases = [before_the_judge(job.requests[at], answers[at]) for at in whole]
        # Batches of equal size, since it waits two seconds for one that is not full.
        size = max(size for size in range(1, job.settings["connections"] + 1) if len(cases) % size == 0)
        verdicts = evaluated(model, cases, size, max_tokens=1, logprobs=True, top_logprobs=2000)
        grades = dict(zip(whole, map(grade, verdicts), strict=True))
        return [(answer, grades.get(at)) for at, answer in enumerate(answers)]

    return work


if __name__ == "__main__":
    perform(lambda job: {"probes": probes, "choices": choices, "judged": judged}[job.kind](job))
