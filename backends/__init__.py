"""How a model is loaded and asked. Knows no rows or gates."""
