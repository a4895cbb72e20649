"""Everything that displays results: the terminal, notebooks, wandb and the local page."""
