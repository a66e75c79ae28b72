"""The recorder's server half: it watches a run through its Grid and its strategy, and emits plain records.

It needs only Python 3.10, numpy and Flower, so that a copy of it can run where tracekit is not installed. Start at
`recorder`, which lists the records.
"""
