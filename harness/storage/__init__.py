"""Stores, resumes, summarizes and verifies runs."""
