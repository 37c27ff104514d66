"""Resolves a recipe, and what a checkpoint passes on, into the plan of one run."""
