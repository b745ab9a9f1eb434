"""The cached backend: for models that cannot share a prefix in place, through their own cache."""
