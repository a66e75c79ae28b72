"""The recorder's server half: it watches a run through its Grid and its strategy."""
