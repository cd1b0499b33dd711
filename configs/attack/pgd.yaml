# Projected gradient descent on the true gradient.
# Step sizes are fractions of epsilon.
name: pgd
_target_: unmask.attacks.PGD
steps: 100
step_size: 0.25
final_step_size: null
momentum: 0.0
random_start: true
restarts: 1
loss: cross_entropy
draws: 1
low_cost_fraction: 0.0
surrogate: false
ignore_defense: false
stop_early: true
detector: ignore
detector_restarts: 0
fixed_draws: false
metadata:
  types: {final_step_size: float}
  ranges:
    momentum: [0, 1]
    low_cost_fraction: [0, 1]
    draws: [1, 10000]
    detector_restarts: [0, 1000000]
  choices:
    loss: [cross_entropy, margin, log_odds, hinge, pairwise_margin, annealed_margin, dlr]
    detector: [ignore, penalty, alternate]
