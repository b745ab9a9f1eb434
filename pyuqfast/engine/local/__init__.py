"""The executor for a transformers model in this process."""
