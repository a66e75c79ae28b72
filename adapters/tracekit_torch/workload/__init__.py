"""The built-in workload's data, models and training. On the CPU it runs without importing torch."""
