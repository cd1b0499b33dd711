# Adversarial training.
name: madry
then: []
metadata:
  training: {classifier_recipe: madry}
  defaults: {dataset: cifar10, norm: linf, epsilon: 8/255}
  paper:
    source: Madry et al.
    masking: none
    model: {quick: compact, full: wrn_34_10}
    claimed_accuracy: 0.4704
    claim: under PGD with 20 steps
    accuracy: 0.47
    authors:
      description: PGD with 20 steps
      attacks:
        - [attack=pgd, attack.steps=20]
    nonadaptive_attack: [attack=pgd, attack.steps=20]
    attack: [attack=pgd]
