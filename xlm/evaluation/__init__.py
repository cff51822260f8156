"""Scores. Each has one name everywhere: OBJECTIVE/LANG/METRIC."""
