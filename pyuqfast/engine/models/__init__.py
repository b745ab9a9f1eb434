"""Loads and identifies a model, and runs its forward pass: our decoder, or transformers'."""
