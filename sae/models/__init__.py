"""Language models: loading, hook points, capture and intervention."""
