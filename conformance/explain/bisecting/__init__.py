"""The work of `conformance bisect`."""
