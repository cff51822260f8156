"""Using a transformer: sampling, beam search and mask filling, on ids."""
