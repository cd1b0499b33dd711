"""Readers for the built-in data sets and for users' images. No module here loads a back end."""
