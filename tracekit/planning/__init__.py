"""From a trace and a choice of factors to what each client does in each round."""
