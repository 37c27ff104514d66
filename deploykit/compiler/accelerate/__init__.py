"""The planner: tries cheaper candidates of a model, and chooses the fastest that keeps its accuracy."""
