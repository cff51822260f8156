"""From files to batches: reading, the token cache, batch iterators and language sampling."""
