"""Engines deliver messages between a server and its clients, and do nothing else."""
