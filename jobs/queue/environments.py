"""A job has its submitter's environment. Only the worker's memory holds all of it; a crash leaves this much."""

import os

from gatelab.store.db.jobs import Job

_SAFE_TO_STORE = (
    *("PATH", "PYTHONPATH", "LD_LIBRARY_PATH", "CUDA_VISIBLE_DEVICES", "OMP_NUM_THREADS"),
    *("HF_HOME", "HF_HUB_CACHE", "HF_HUB_OFFLINE", "USE_HUB_KERNELS", "XDG_CACHE_HOME"),
    *("KUBECONFIG", "CONTAINERS_CONF", "CONTAINERS_STORAGE_CONF", "DOCKER_CONTEXT"),
)
_NEEDS = "needs the environment variable "


def safe_settings() -> dict[str, str]:
    return {name: os.environ[name] for name in _SAFE_TO_STORE if name in os.environ}


def restored(settings: dict[str, str]) -> dict[str, str]:
    """Return this process's environment, with a job's own settings."""
    return {name: value for name, value in os.environ.items() if name not in _SAFE_TO_STORE} | settings


def needs_secrets(missing: list[str]) -> str:
    return f"{_NEEDS}{', '.join(missing)}: set it, and run `gatelab wait`"


def lacks_secrets(job: Job) -> bool:
    return job.state == "queued" and (job.waiting or "").startswith(_NEEDS)
