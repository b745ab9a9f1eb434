"""A short answer: it is found in each path, voted on, and scored under every path."""
