"""From files to batches: reader, token cache, iterators and the mixture of languages."""
