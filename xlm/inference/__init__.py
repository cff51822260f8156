"""Inference: decoding (sampling and beam search), mask filling and sentence embeddings."""
