"""From a language model and text to batches of activations."""
