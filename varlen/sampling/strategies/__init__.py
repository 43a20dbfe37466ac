"""The ways to group items into batches: within a padding rate, or packed into rows."""
