"""`check`: find what would go wrong in training."""
