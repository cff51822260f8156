"""`xlm align`: links between the words of translations, from any encoder."""
