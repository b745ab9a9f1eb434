"""Turns an image into the rows that take the place of its tokens' embeddings."""
