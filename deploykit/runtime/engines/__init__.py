"""From pixels to named outputs. Each runtime is one file, listed in `registry`."""
