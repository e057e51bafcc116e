"""Runs a training step on a Ray cluster. Only a job that does so imports Ray."""

import os

# Ray reads these as it is imported. Under `uv run` it would upload the current folder, which is the lab.
os.environ.update(RAY_USAGE_STATS_ENABLED="0", RAY_ENABLE_UV_RUN_RUNTIME_ENV="0")
