"""`xlm mine`: finding translations in two unaligned texts."""
