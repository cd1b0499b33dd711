# Square attack: random search without gradients.
name: square
_target_: unmask.attacks.SquareAttack
steps: 5000
initial_area_fraction: 0.8
metadata:
  ranges: {initial_area_fraction: [0.000001, 1]}
