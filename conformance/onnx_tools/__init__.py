"""Helpers for ONNX graphs, which the converters, the targets and the runtime share."""
