"""What any trained task can do: scoring, sentence and word embeddings, ensembles, 16 bits."""
