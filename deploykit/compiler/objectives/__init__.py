"""For each task: how to take outputs from a module, and the distances that calibration, training and repair reduce."""
