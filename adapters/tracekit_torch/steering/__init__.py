"""Steering someone else's PyTorch code: which samples its DataLoaders give, in what batches, and a proximal term."""
