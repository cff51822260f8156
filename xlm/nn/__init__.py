"""The transformer, its KV cache and its loss: tensors in, tensors out."""
