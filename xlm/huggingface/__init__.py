"""Models to and from Hugging Face's formats. transformers itself is never imported."""
