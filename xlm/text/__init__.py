"""Tokenizers: training, encoding, and the text.field vocabulary file."""
