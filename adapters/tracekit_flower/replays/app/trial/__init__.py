"""A trial: a few small turns of the app's client, which show whether it follows a plan, by what means, and why not."""
