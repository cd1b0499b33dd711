# The fast minimum-norm attack: the closest example within epsilon, in linf or l2.
name: fmn
_target_: unmask.attacks.FMN
steps: 100
step_size: null # the l2 length of the first step; 1 under l2 and 10 under linf
radius_rate: 0.05
draws: 1
surrogate: false
stop_early: false
metadata:
  ranges: {step_size: [0.000001, 1000000], radius_rate: [0.001, 0.999]}
