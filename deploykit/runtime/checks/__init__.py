"""Measurements of a finished bundle. None of them needs torch."""
