"""`xlm check`, `xlm clean`, and the warnings that `xlm train` gives about its data."""
