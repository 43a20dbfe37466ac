"""The ways to group items into batches: within a padding rate, by buckets, or packed into rows."""
