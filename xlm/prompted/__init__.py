"""`--task prompted`: records as prompts and targets, laid out by a template."""
