"""Network definitions, checkpoints, and adapters for Keras and PyTorch models.

This package exports nothing, so that `weights` and `hub` can be imported without a back end.
"""
