# The minimum-l2 attack of Carlini and Wagner, projected onto the threat model.
name: cw
_target_: unmask.attacks.CarliniWagnerL2
steps: 200
rounds: 6
learning_rate: 0.01
first_weight: 0.1
confidence: 0.0
detector: ignore
ignore_defense: false
stop_early: false
metadata:
  choices:
    detector: [ignore, penalty, alternate]
