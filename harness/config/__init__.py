"""Settings: from YAML files and command-line overrides to a typed `RunConfig`. Imports no back end."""
