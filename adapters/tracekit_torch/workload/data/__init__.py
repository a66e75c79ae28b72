"""Data sets, from each kind of `--data` source to the samples that a model takes."""
