"""`xlm check`, and the warnings that `xlm train` gives about its data."""
