"""A conformance and regression suite for PaddlePaddle on TensorRT."""

__version__ = "0.1.0"
