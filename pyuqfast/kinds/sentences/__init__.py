"""A long reply that should follow from its context. Each sentence is judged."""
