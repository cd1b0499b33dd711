# Diagnoses and repairs the gradients, then attacks adaptively (the default).
name: auto
_target_: unmask.attacks.AdaptiveAttack
effort: 1.0
surrogate_path: null # file.py:name of a differentiable approximation of the defended model
metadata:
  ranges: {effort: [0.001, 1000]}
