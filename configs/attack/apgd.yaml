# Auto-PGD: cross-entropy, then targeted DLR toward the most probable classes.
name: apgd
_target_: unmask.attacks.APGD
steps: 100
target_class_count: 9
draws: 20
surrogate: false
low_cost_fraction: 0.8
metadata:
  ranges:
    target_class_count: [0, 1000000]
    draws: [1, 10000]
    low_cost_fraction: [0, 1]
