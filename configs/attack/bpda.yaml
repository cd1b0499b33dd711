# PGD with each defense's surrogate in the backward pass, and EOT.
defaults: [eot_pgd, _self_]
name: bpda
surrogate: true
