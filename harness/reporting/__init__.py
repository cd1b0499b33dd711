"""Formats results as text, tables, plots and an HTML report."""
