"""The pipeline: a compiled recipe takes samples through read, plan, place, fill and derive."""
