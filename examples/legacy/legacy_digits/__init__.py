"""Handwritten digits with a NumPyClient and a legacy strategy."""
