"""What the kinds share of the method: sample, vote, fill the table, measure and conclude.

It does not run a model. It sends requests to an executor: see `pyuqfast.engine.requests`.
"""
