"""Reports, for the terminal and for files."""
