"""The `varlen` command."""

from varlen.cli.arguments import main

__all__ = ["main"]
