"""Fused operations. Each has a plain PyTorch `reference`, and a `plan` that picks Triton launches for a bucket.

An operation is a named tuple whose operands are FX nodes while passes run, and `Value`s once lowered.
FX looks inside named tuples, so it tracks and replaces those operands like any other argument.
"""
