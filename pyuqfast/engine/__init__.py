"""Executors carry out the requests of jobs, under one loop. `requests` defines both."""
