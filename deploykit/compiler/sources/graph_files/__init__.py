"""Finished graphs as models: an ONNX file becomes a module, and a PyTorch program becomes ONNX first."""
