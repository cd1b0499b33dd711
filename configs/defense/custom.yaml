# Your own function, module, stage or detector, from defense.path.
name: custom
then: []
_target_: unmask.defenses.custom.load_defense
path: null # file.py:name
metadata:
  defaults: {dataset: cifar10}
