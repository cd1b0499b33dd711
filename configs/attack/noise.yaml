# Random points on the boundary of the threat model.
name: noise
_target_: unmask.attacks.RandomNoiseAttack
steps: 100
