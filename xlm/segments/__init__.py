"""Between what people type and what a translator's network reads: sentences, and back again."""
