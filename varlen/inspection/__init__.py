"""The functions behind the command line: `suggest` a recipe, `check` data against one, `show` a batch."""
