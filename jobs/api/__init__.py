"""All that a command or a key press calls."""
