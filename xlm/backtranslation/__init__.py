"""Learning to translate from plain text, and from pairs that a machine wrote."""
