"""Small helpers that know nothing of recipes."""
