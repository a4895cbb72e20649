"""Training: from batches of activations to a dictionary."""
