"""`--task tag`: a label for each word, as for names and parts of speech."""
