"""Takes a candidate out of the lab, as a small lab of its own that needs no data and no training."""

import os
import shutil
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from gatelab.backends.elsewhere.steps import python_of
from gatelab.backends.machine.artifacts import require_intact
from gatelab.backends.machine.weights import Weights, files_of
from gatelab.backends.models import Model, OnThisMachine, Server
from gatelab.jobs.candidates.base import Candidate
from gatelab.jobs.candidates.compose import Composition
from gatelab.jobs.candidates.direct import DecisionCandidate, TrainedCandidate
from gatelab.jobs.candidates.prompted import PromptedCandidate
from gatelab.jobs.candidates.recorded import RecordedCandidate
from gatelab.jobs.plan.experiment import Experiment
from gatelab.jobs.plan.own_models import origin_of
from gatelab.store.corpus.chunks import Address
from gatelab.store.corpus.homes import opened
from gatelab.store.db.connection import remember
from gatelab.store.errors import LabError
from gatelab.store.files import write_json_lines
from gatelab.store.folder import LAB_FILE
from gatelab.store.lab.candidates import Prompted, Python, Rule
from gatelab.store.lab.fields import Table
from gatelab.store.lab.models import Place


class Exporter:
    def __init__(self, experiment: Experiment, folder: Path, choice: str | None, for_service: bool = False) -> None:
        """`for_service` makes the copy that a promotion keeps inside the lab."""
        self._experiment = experiment
        self._snapshot = experiment.snapshot
        self._folder = folder
        self._root = experiment.folder.root / experiment.snapshot.base
        self._choice = choice
        self._for_service = for_service
        self._tables: dict[str, dict[str, Any]] = {
            section: {} for section in ("choices", "data", "corpora", "models", "candidates")
        }

    def write(self, name: str) -> None:
        import tomli_w

        if self._choice:
            question = self._experiment.question(self._choice)
            options = {option.name: option.description for option in question.options}
            self._tables["choices"][self._choice] = {"question": question.text, "options": options}
        self._add(self._experiment.candidate(name))
        tables = {section: entries for section, entries in self._tables.items() if entries}
        heading = f"# The candidate {name}. In this folder: gatelab ask {name} TEXT\n\n"
        (self._folder / LAB_FILE).write_text(heading + tomli_w.dumps(tables), encoding="utf-8")

    def _add(self, candidate: Candidate) -> None:
        lab, name = self._experiment.lab, candidate.name
        if name in self._tables["candidates"]:
            return
        spec = lab.candidates.get(name)
        table = _settings(spec) if spec else {}
        if isinstance(candidate, PromptedCandidate):
            self._add_model(candidate.model)
            if not isinstance(spec, Prompted):
                return
            table |= self._prompt(candidate, spec)
        elif isinstance(candidate, TrainedCandidate | DecisionCandidate):
            assert candidate.model
            shutil.copytree(candidate.model.weights.location, self._folder / name, copy_function=self._copy)
            table = {"kind": "decision", "path": name}
        elif isinstance(candidate, RecordedCandidate):
            if not self._for_service:
                raise LabError(f"{name!r} is recorded, so it cannot answer outside the lab. Export another.")
            table = {"kind": "recorded", "column": name}  # the promotion supplies its answers
        elif isinstance(spec, Python):
            table["function"] = self._function(name, spec)
        elif isinstance(spec, Rule):
            table |= self._rule(name, spec)
        elif isinstance(candidate, Composition) and candidate.spec.calibrate and self._choice:
            del table["calibrate"], table["max_miss"]
            table["threshold"] = candidate.threshold(self._experiment.question(self._choice))[0]
        self._tables["candidates"][name] = table
        for part in candidate.parts():
            self._add(part)

    def _table_file(self, name: str, records: Iterable[dict[str, str]]) -> str:
        write_json_lines(self._folder / f"{name}.jsonl", records)
        return f"{name}.jsonl"

    def _add_model(self, model: Model) -> None:
        name, table = model.name, _settings(self._experiment.lab.model(model.name))
        if name in self._tables["models"]:
            return
        if isinstance(model, Server):
            runtime = model.runtime
            table |= {"program": runtime.program} if runtime.program and "program" in table else {}
            table |= {"flags": runtime.with_full_paths(model.spec.flags)} if runtime.files else {}
        if isinstance(model, OnThisMachine):
            table = {key: value for key, value in table.items() if key not in ("base", "quantize", "convert")}
            if self._for_service and model.prepared.steps and (place := model.prepared.steps[0].place) != Place():
                python = {"python": python_of(place, self._root)} if place.python else {}
                table["convert"] = _settings(place) | python
            table |= self._weights(model)
        self._tables["models"][name] = table

    def _weights(self, model: OnThisMachine) -> dict[str, str]:
        """Within the lab the recipe is kept, and finds what was made of it. Outside, the result is copied."""
        if model.prepared.steps and not self._for_service:
            made = model.prepared.steps[-1].folder
            require_intact(made, partial(remember, self._experiment.book.db))
            shutil.copytree(made, self._folder / model.name)
            return {"weights": f"./{model.name / Path(model.weights.location).relative_to(made)}"}
        base, *adapter = model.prepared.origins
        table = (
            {"weights": self._adapter(model.name, *adapter), "base": _pinned(base)}
            if adapter
            else {"weights": _pinned(base)}
        )
        quantize = origin_of(self._experiment.lab, model.name).quantize
        return table | ({"quantize": quantize} if quantize and model.prepared.steps else {})

    def _adapter(self, name: str, adapter: Weights) -> str:
        """It is small, and the next training would overwrite it."""
        if adapter.on_hub:
            return _pinned(adapter)
        source = Path(adapter.location)
        for file in files_of(source):
            (target := self._folder / name / file.relative_to(source)).parent.mkdir(parents=True, exist_ok=True)
            self._copy(str(file), str(target))
        return f"./{name}"

    def _add_corpus(self, name: str) -> None:
        """As a SQLite file, wherever it lives, so that a later refresh does not change what was gated."""
        spec, corpus = self._experiment.lab.corpora[name], self._snapshot.corpora[name]
        if name in self._tables["corpora"]:
            return
        with opened(corpus.address) as home, opened(Address(str(self._folder / f"{name}.db"))) as copy:
            documents, state = list(home.documents()), home.state()
            if state.version != corpus.version:
                raise LabError(f"The corpus {name} has been refreshed since. Run `gatelab run`, and then this again.")
            copy.swap(copy.state(), state, documents, ())
        kept = spec.model_dump(include={"chunk_size", "query_prefix", "document_prefix"}, exclude_defaults=True)
        embedder = _pinned(self._snapshot.weights[spec.embedder])
        self._tables["corpora"][name] = kept | {"file": f"{name}.db", "embedder": embedder}

    def _prompt(self, candidate: PromptedCandidate, spec: Prompted) -> dict[str, Any]:
        table: dict[str, Any] = {"system": [f"{candidate.name}-{number + 1}.md" for number in range(len(spec.system))]}
        for block, file in zip(spec.system, table["system"], strict=True):
            (self._folder / file).write_text(self._snapshot.texts[block] + "\n", encoding="utf-8")
        if spec.retrieve:
            self._add_corpus(spec.retrieve)
        for key, rows in (("examples", candidate.examples), ("debias", candidate.debias_rows)):
            if rows:
                table[key] = f"{candidate.name}-{key}"
                records = ({"input": row.input, "target": row.target} for row in rows)
                self._tables["data"][table[key]] = {"path": self._table_file(table[key], records)}
        return table

    def _rule(self, name: str, spec: Rule) -> dict[str, Any]:
        records = (
            {
                "operation": op.name,
                "option": op.option,
                "description": op.description,
                "examples": "|".join(op.examples),
            }
            for op in self._snapshot.operations[name]
        )
        stem = spec.stem if spec.stem in self._experiment.lab.tables() else _pinned(self._snapshot.weights[spec.stem])
        return {"table": self._table_file(name, records), "stem": stem}

    def _function(self, name: str, spec: Python) -> str:
        file = f"{name}.py"
        if self._for_service:  # it goes on running beside the files that it reads
            file = os.path.relpath(self._experiment.folder.root / spec.file, self._folder)
        else:
            (self._folder / file).write_text(self._snapshot.texts[spec.file], encoding="utf-8")
        return f"{file}:{spec.function.rpartition(':')[2]}"

    def _copy(self, source: str, target: str) -> None:
        # Our own artifacts never change, so within the lab a link is as good as a copy.
        ours = self._for_service and Path(source).is_relative_to(self._experiment.folder.state)
        (os.link if ours else shutil.copy2)(source, target)


def _pinned(weights: Weights) -> str:
    return f"{weights.location}@{weights.revision}" if weights.on_hub else weights.location


def _settings(spec: Table) -> dict[str, Any]:
    return spec.model_dump(mode="json", exclude_defaults=True)
