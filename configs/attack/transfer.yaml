# Attacks the undefended classifier, and scores on the defended one.
defaults: [pgd, _self_]
name: transfer
steps: 20
ignore_defense: true
stop_early: false
