"""Running a plan: the grids that steer a run, its verification, and the entry points."""
