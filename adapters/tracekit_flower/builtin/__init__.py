"""The built-in workload: an ordinary Flower app that trains the thesis's CNN, or a small MLP."""
