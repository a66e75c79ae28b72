"""Studies: which arms to run, and what their runs show. Running them is `tracekit_flower.studies`'s job."""
