"""`xlm serve`: a model over HTTP, in LibreTranslate's protocol and on a page of its own."""
