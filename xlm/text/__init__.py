"""Tokenizers, and the files that carry a vocabulary to people and scripts."""
