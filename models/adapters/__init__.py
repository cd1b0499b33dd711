"""Adapters that expose Keras models and PyTorch modules as a `Classifier` with forward hooks."""
