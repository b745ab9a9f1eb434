"""Readers of text that several kinds need: numbers, units, JSON, citations, and where text ends."""
