# PGD on gradients from finite differences, with one query for each input value.
name: finite_difference
_target_: unmask.attacks.FiniteDifferenceAttack
steps: 12
