# harness/config/schema.py has the type and the default of each setting outside these groups.
defaults:
  - unmask_schema
  - _self_
  - scale: quick
  - dataset: null # defaults to metadata.defaults.dataset of the defense
  - model: null # defaults to metadata.defaults.model of the data set
  - defense: none
  - attack: auto
  - experiment: null
