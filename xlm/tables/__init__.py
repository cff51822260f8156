"""`--task table`: text with tables, as in TaBERT (Yin et al., 2020)."""
