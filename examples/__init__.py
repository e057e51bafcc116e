"""Labs that `gatelab init --example` copies."""
