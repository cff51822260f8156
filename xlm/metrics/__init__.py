"""What scores mean, and the translation metrics."""
