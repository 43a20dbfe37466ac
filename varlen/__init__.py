"""Batches of variable-length samples for PyTorch, from a short recipe."""
