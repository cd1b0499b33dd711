# PGD with expectation over transformation, for stochastic defenses.
defaults: [pgd, _self_]
name: eot_pgd
final_step_size: 0.02
momentum: 0.8
random_start: false
loss: log_odds
draws: 10
low_cost_fraction: 0.7
