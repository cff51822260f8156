"""Files of tagged words. A tagger reads their tags, and every other task their sentences."""
