"""What is stale, and which jobs bring it up to date."""
