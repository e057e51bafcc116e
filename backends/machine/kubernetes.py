"""Takes Kubernetes workloads off a node and puts them back, through kubectl."""

import json
import subprocess
import time
from typing import Any

from pydantic import BaseModel

from gatelab.store.errors import WorkError

Spec = dict[str, Any]
_KEPT_OF_METADATA = ("name", "namespace", "labels", "annotations")


class Cluster(BaseModel):
    kubectl: list[str]
    """With its kubeconfig, context and namespace spelt out, since another shell may do the restoring."""
    timeout: float

    def run(self, *arguments: str, given: Spec | None = None) -> str:
        try:
            ended = subprocess.run(
                [*self.kubectl, *arguments],
                input=json.dumps(given) if given else "",
                capture_output=True,
                text=True,
                timeout=self.timeout,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise WorkError(f"`kubectl {arguments[0]}` failed: {error}") from None
        if ended.returncode:
            said = ended.stderr.strip().rpartition("\n")[2]
            raise WorkError(f"`kubectl {arguments[0]}` failed: {said[:500]}")
        return ended.stdout

    def get(self, workload: str) -> Spec | None:
        found = self.run("get", workload, "--ignore-not-found", "--output=json")
        return json.loads(found) if found.strip() else None

    def spec_to_save(self, workload: str) -> Spec:
        if not (spec := self.get(workload)):
            raise WorkError(f"the cluster has no {workload}. Check its name, and `namespace`")
        for owner in spec["metadata"].get("ownerReferences", []):
            if owner.get("controller"):
                raise WorkError(
                    f"{workload} belongs to the {owner['kind']} {owner['name']}, which would bring it back at once. "
                    "Name the deployment or stateful set instead"
                )
        return spec

    def evict(self, spec: Spec) -> None:
        if spec["kind"] == "Pod":
            self.run("delete", _name(spec), "--ignore-not-found", "--wait=false")
        else:
            self.run("scale", _name(spec), "--replicas=0")

    def wait_until_gone(self, spec: Spec) -> None:
        """A pod holds its memory until it has ended, which is after its controller stops counting it."""
        deadline = time.monotonic() + self.timeout
        while self.get(_name(spec)) if spec["kind"] == "Pod" else self._pods_of(spec):
            if time.monotonic() > deadline:
                raise WorkError(f"{_name(spec)} still has a pod after {self.timeout:g} s. Raise `timeout`")
            time.sleep(0.5)

    def _pods_of(self, spec: Spec) -> list[str]:
        selector = spec["spec"]["selector"]
        terms = [f"{label}={value}" for label, value in selector.get("matchLabels", {}).items()]
        for term in selector.get("matchExpressions", []):
            key, values = term["key"], ",".join(term.get("values", []))
            forms = {"In": f"{key} in ({values})", "NotIn": f"{key} notin ({values})", "Exists": key}
            terms.append(forms.get(term["operator"], f"!{key}"))
        alive = "--field-selector=status.phase!=Succeeded,status.phase!=Failed"
        return self.run("get", "pods", f"--selector={','.join(terms)}", alive, "--output=name").split()

    def restore(self, spec: Spec) -> None:
        """What someone else has brought back meanwhile is left as it is."""
        now = self.get(_name(spec))
        if now and now["metadata"].get("deletionTimestamp"):
            self.wait_until_gone(spec)
            now = self.get(_name(spec))
        if not now:
            self.run("create", "--filename=-", given=_for_creation(spec))
        elif spec["kind"] != "Pod" and not now["spec"]["replicas"]:
            self.run("scale", _name(spec), f"--replicas={spec['spec']['replicas']}")


def _name(spec: Spec) -> str:
    return f"{spec['kind'].lower()}/{spec['metadata']['name']}"


def _for_creation(spec: Spec) -> Spec:
    metadata = {key: value for key, value in spec["metadata"].items() if key in _KEPT_OF_METADATA}
    body = {key: value for key, value in spec["spec"].items() if key != "ephemeralContainers"}
    return {"apiVersion": spec["apiVersion"], "kind": spec["kind"], "metadata": metadata, "spec": body}
