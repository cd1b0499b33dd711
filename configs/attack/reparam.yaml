# Optimizes the latent vector of a defense that projects onto a generator.
name: reparam
_target_: unmask.attacks.ReparameterizationAttack
steps: 300
learning_rate: 0.05
noise_norm: 1.0
draws: 1
restarts: 3
metadata:
  ranges:
    noise_norm: [0, 1000000]
    draws: [1, 10000]
