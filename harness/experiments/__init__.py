"""The experiments of the paper, each a list of evaluation jobs."""
