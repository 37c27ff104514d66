"""The quantizer: capture, fold, place, calibrate, then lower for each target."""
