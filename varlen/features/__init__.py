"""From raw values to what a model takes: tokenizers, chat templates and audio features."""
