"""Weights from files: fetching, reading safely, finding the right set, filtering, and reporting."""
