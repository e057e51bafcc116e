"""Runs a step in another Python environment, or in a container."""
