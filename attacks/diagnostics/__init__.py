"""Experiments on a few images that test the gradients of a defense, and repair them."""
