"""The models' forward and backward passes for the CPU, written out in numpy.

These models are so small that autograd, an optimizer object and general convolution routines cost several times
their arithmetic. Every array here has the samples of a batch along its last axis.
"""
