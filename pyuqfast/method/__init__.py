"""The method for one prompt: render, sample, read, vote, score, conclude.

It does not run a model. It sends requests to an executor: see `pyuqfast.engine.requests`.
"""
