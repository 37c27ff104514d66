"""Long jobs: a results file that survives a kill, and Ray."""
