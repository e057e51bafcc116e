"""Merging, converting and quantising weights. Files in, files out."""
