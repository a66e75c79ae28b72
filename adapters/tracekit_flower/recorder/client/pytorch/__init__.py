"""Inferring a client's values from its PyTorch loop. Nothing here imports torch.

`hooks` tells a `loop` what the app does, `inference` turns that into values, and `labels` decides what may be counted.
"""
