"""Threat models, PRNG keys, the classifier and defense interfaces, and the back-end layer."""
