"""Models that run on a server: the whole method there, or only the sampling."""
