"""What the stages hand to one another: columns of values, their plans, and where they lie in a batch."""
