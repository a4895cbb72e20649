"""The MNIST baseline autoencoders."""
