"""Graph rewrites. Each is a function from a graph to its number of matches; `order.py` lists them."""
