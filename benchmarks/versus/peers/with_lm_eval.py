"""lm-eval: a choice suite in process, or probes on an endpoint."""

import math
import runpy
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import datasets
from handover import perform
from lm_eval.evaluator import evaluate
from lm_eval.tasks import TaskManager


def samples(model: Any, documents: list[dict[str, Any]], task: dict[str, Any], **options: Any) -> list[dict[str, Any]]:
    data = datasets.DatasetDict(test=datasets.Dataset.from_list(documents))
    task |= {"task": "suite", "custom_dataset": lambda **_: data, "test_split": "test"}
    task |= {"doc_to_text": "text", "doc_to_target": "target"}
    # Its usual entry point would first index all its own tasks, and describe the environment.
    tasks = TaskManager(include_defaults=False).load([task | {"num_fewshot": 0}])
    found = evaluate(model, tasks, bootstrap_iters=0, **options)["samples"]["suite"]
    return sorted(found, key=lambda sample: sample["doc_id"])


def choices(job: SimpleNamespace) -> Callable[[], object]:
    from lm_eval.models.huggingface import HFLM

    runpy.run_path(job.gatelabs_attention)  # which registers it
    model = HFLM(job.weights, dtype=job.dtype, device=job.device, **job.settings)
    template = {"tokenize": False, "add_generation_prompt": True}
    documents = [
        {
            "text": model.tokenizer.apply_chat_template(each["messages"], **template),
            "target": job.options.index(each["target"]),
        }
        for each in job.requests
    ]
    task = {"output_type": "multiple_choice", "doc_to_choice": job.options, "target_delimiter": ""}
    task["metric_list"] = [{"metric": "acc"}]

    def shares(sample: dict[str, Any]) -> dict[str, float]:
        weights = [math.exp(logprob) for logprob, _ in sample["filtered_resps"]]
        return {name: weight / sum(weights) for name, weight in zip(job.options, weights, strict=True)}

    return lambda: list(map(shares, samples(model, documents, task)))


def probes(job: SimpleNamespace) -> Callable[[], object]:
    from lm_eval.models.openai_completions import LocalChatCompletion

    model = LocalChatCompletion(base_url=f"{job.url}/chat/completions", model="instant", **job.settings)
    task = {"output_type": "generate_until", "metric_list": [{"metric": "exact_match"}]}
    documents = [{"text": row["input"], "target": row["target"]} for row in job.rows]
    return lambda: sum(float(s["exact_match"]) for s in samples(model, documents, task, apply_chat_template=True))


if __name__ == "__main__":
    perform(lambda job: {"choices": choices, "probes": probes}[job.kind](job))
