"""From a PyTorch module to the graphs of a bundle: capture, ONNX, float16, TorchScript and the exported program."""
