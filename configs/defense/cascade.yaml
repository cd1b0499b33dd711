# Cascade adversarial training.
name: cascade
then: []
metadata:
  training: {classifier_recipe: cascade}
  defaults: {dataset: cifar10, norm: linf, epsilon: 4/255}
  paper:
    source: Na et al.
    masking: none
    model: {quick: compact, full: wrn_34_10}
    claimed_accuracy: 0.16
    claim: under an optimization-based attack
    accuracy: 0.15
    authors:
      description: PGD on the margin loss
      attacks:
        - [attack=pgd, attack.loss=margin]
    nonadaptive_attack: [attack=fgsm]
    attack: [attack=pgd]
