"""The method for one prompt: render, sample, read, vote, score, conclude.

It knows no model. What it needs of one it asks of an executor, through `pyuqfast.requests`.
"""
