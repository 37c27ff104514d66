"""Pixels to logits. Each runtime is one file, listed in `registry`."""
