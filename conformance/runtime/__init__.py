"""Builds and runs TensorRT engines. Apart from `edition` and `plan`, these modules belong in worker processes."""
