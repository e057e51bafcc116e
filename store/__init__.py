"""What is declared and what is recorded."""
