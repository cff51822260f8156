"""The transformer, its loss and its decoding steps: tensors in, tensors out.

Begin with `transformer`, which is the whole model. `stock` tells whether a researcher changed it.
"""
