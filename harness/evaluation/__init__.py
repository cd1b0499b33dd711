"""Attacks and scores one shard of images. The command line and the Python API share this code."""
