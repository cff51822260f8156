"""`xlm score`, and minimal pairs in `xlm evaluate`."""
