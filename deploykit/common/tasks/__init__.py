"""What a network's outputs mean: one file for each task. NumPy only, so that serving can use it."""
