"""A conformance and regression suite for PaddlePaddle on TensorRT.

PYTEST_DONT_REWRITE
"""

__version__ = "0.1.0"
