"""Measure kernels, steps and the whole engine."""
