"""Training of the classifiers and of the components that defenses need. `job.run_recipe` is the entry."""
