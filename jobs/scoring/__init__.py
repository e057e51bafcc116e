"""From stored answers to verdicts."""
