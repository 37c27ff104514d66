"""Recipes: their schema, and how files, flags and `--set` combine into one."""
