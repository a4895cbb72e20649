"""Interventions on features, generation, sweeps and attribution."""
