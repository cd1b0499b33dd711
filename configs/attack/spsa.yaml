# Estimates the gradient by finite differences along random directions.
name: spsa
_target_: unmask.attacks.SPSA
steps: 100
draws: 64
learning_rate: 0.01
probe_size: 0.01
metadata:
  ranges: {draws: [1, 10000]}
