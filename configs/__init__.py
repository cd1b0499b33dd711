"""The YAML files of the Hydra configuration groups."""
