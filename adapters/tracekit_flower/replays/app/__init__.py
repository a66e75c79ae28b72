"""Replaying a trace into the user's own Flower app, which is not edited."""
