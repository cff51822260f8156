"""Evaluation. Each score has one name everywhere: OBJECTIVE/LANG/METRIC."""
