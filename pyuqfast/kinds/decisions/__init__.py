"""Typed questions about one input. Each option is scored by its name."""
