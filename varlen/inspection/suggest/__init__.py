"""`suggest`: write a recipe for a data set."""
