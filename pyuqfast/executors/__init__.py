"""Executors carry out the requests of jobs: see `pyuqfast.requests`."""
