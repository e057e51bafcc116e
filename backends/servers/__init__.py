"""Servers that gatelab starts, and why one did not."""
