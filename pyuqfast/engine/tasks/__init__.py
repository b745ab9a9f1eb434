"""What a job can ask for: sampled paths, scores, token statistics, and work done elsewhere.

A job is a generator that yields tasks and returns its result. ``yield from task.run()`` hands a
task to the scheduler and resumes with its outcome, so a job reads as straight-line code while the
scheduler batches it with others.
"""

from pyuqfast.engine.tasks.base import Job, Task, Wait, caught
from pyuqfast.engine.tasks.sample import Sample, Shoot
from pyuqfast.engine.tasks.score import Query, Score, TokenStats

__all__ = ["Job", "Query", "Sample", "Score", "Shoot", "Task", "TokenStats", "Wait", "caught"]
