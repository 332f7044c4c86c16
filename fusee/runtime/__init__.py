"""Serve requests from a compiled program."""
