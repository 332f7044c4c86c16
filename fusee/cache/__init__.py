"""Compiled programs on disk: their keys, their files, and the store that keeps them."""
