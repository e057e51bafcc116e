"""The `[evict]` tables."""

import re
from typing import Self

from pydantic import Field, field_validator, model_validator

from gatelab.store.lab.fields import Arguments, Names, Positive, Table


class Evict(Table):
    workloads: Names = Field(default=[])
    namespace: str | None = None
    context: str | None = None
    kubeconfig: str | None = None
    kubectl: Arguments = Field(default=["kubectl"])
    stop: str | None = None
    restore: str | None = None
    timeout: Positive = 300

    @field_validator("workloads")
    @classmethod
    def _kind_and_name(cls, workloads: list[str]) -> list[str]:
        for workload in workloads:
            if not re.fullmatch(r"(deployment|statefulset|replicaset|pod)/[a-z0-9][a-z0-9.-]*", workload):
                raise ValueError(
                    f"write {workload!r} as deployment/NAME, statefulset/NAME, replicaset/NAME or pod/NAME."
                )
        return workloads

    @model_validator(mode="after")
    def _one_way(self) -> Self:
        if bool(self.stop) != bool(self.restore) or bool(self.stop) == bool(self.workloads):
            raise ValueError("needs either `workloads`, or both `stop` and `restore`.")
        return self
