# Maximizes the misclassification margin, to evade a detector.
defaults: [pgd, _self_]
name: high_confidence
final_step_size: 0.02
momentum: 0.8
loss: log_odds
stop_early: false
low_cost_fraction: 0.9
detector_restarts: 2
