"""Runs a training step on a Ray cluster. Only a job that does so imports Ray."""
