# No defense.
name: none
then: []
metadata:
  defaults: {dataset: cifar10}
