"""Trains a LoRA adapter. Files in, files out."""
