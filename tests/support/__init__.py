"""Models, fixtures and runners that several test modules use."""
