# One gradient step of size epsilon.
defaults: [pgd, _self_]
name: fgsm
_target_: unmask.attacks.FGSM
steps: 1
step_size: 1.0
random_start: false
