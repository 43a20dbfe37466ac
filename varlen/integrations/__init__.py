"""varlen in training frameworks. Each module imports its framework, so this package imports none."""
