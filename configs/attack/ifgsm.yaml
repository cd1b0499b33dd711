# Iterative FGSM on the undefended classifier, or on a defense's fixed patterns.
name: ifgsm
_target_: unmask.attacks.IterativeFGSM
steps: 10
step_size: 0.25
fixed_patterns: false
