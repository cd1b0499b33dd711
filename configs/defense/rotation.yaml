# A random rotation.
name: rotation
then: []
_target_: unmask.defenses.RandomRotation
degrees: 45.0 # the maximum angle in both directions
metadata:
  ranges: {degrees: [0, 360]}
  defaults:
    dataset: {quick: nips17, full: imagenet}
    norm: linf
    epsilon: 8/255
