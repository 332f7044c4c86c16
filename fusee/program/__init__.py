"""A compiled program as plain data, and the two ways to run one: from GPU binaries, or on the references."""
