"""The task interface, and the three objectives of XLM: causal, masked and translation."""
