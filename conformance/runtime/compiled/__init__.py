"""Loads libraries of C++ plugins, and calls their plugins through a small C++ host."""
