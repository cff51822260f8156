"""The trainer and its parts: setup, data loading, optimizers, run directory and logging."""
