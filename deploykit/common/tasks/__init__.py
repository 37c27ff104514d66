"""What a network's outputs mean: one file for each task. It needs no torch, so that serving can use it."""
