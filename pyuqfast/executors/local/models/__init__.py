"""What we know of a transformers model, and the views through which we run it."""
