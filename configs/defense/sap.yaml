# Stochastic activation pruning.
name: sap
then: []
_target_: unmask.defenses.StochasticActivationPruning
passes: 1 # the authors average 100
sampling: authors # or paper: the position and sampling of Athalye et al.
metadata:
  ranges: {passes: [1, 10000]}
  choices: {sampling: [authors, paper]}
  defaults: {dataset: cifar10, norm: linf, epsilon: 8/255}
  paper:
    source: Dhillon et al.
    masking: stochastic
    model: {quick: resnet20, full: wrn_34_10}
    claimed_accuracy: 0.51
    claim: under FGSM at linf 4/255, for the mean of 100 passes
    accuracy: 0.0
    authors:
      description: FGSM with 100 gradient samples, against the mean of 100 passes
      attacks:
        - [attack=fgsm]
      conditions: [epsilon=4/255, defense.passes=100]
      attack: &erratum [attack=bpda, attack.draws=1, attack.low_cost_fraction=0.9]
      max_images: &ensemble_images {default: 8, published: 100}
    nonadaptive_attack: [attack=pgd, attack.steps=20]
    attack: [attack=eot_pgd]
    further_attacks:
      - [attack=bpda]
    second:
      conditions: [defense.passes=100]
      attack: *erratum
      max_images: *ensemble_images
