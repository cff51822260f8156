"""Turning a transformer's logits into text: sampling, beam search and mask filling."""
