"""What is served on the stable port."""
