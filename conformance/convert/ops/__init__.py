"""The converters that lower Paddle's ops to TensorRT's own layers, a module for each family."""
