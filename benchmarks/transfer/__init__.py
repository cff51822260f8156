"""XLM's claims at a small scale, and classifiers carried across languages."""
