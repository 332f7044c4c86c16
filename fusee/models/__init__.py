"""Find and read checkpoints, and build transformers' own module for one."""
