# Logit-space projected gradient ascent, for thermometer encoding.
name: ls_pga
_target_: unmask.attacks.LSPGA
steps: 7
step_size: 0.01
annealing_factor: 1.2
signed: true
random_start: false
