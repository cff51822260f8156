"""A translator's lexicon: what counting learns from the pairs, and the drafts that it writes."""
