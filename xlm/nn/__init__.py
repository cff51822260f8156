"""The transformer, its decoding cache and its loss: tensors in, tensors out."""
