"""`xlm compare`: the test scores of several runs, with intervals and paired tests."""
