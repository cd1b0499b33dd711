# Thermometer encoding, adversarially trained.
name: thermometer_adv
then: []
_target_: unmask.defenses.ThermometerEncoding
metadata:
  training: {classifier_recipe: thermometer_adv}
  defaults: {dataset: cifar10, norm: linf, epsilon: 8/255}
  paper:
    source: Buckman et al.
    masking: shattered
    model: {quick: compact, full: wrn_34_10}
    claimed_accuracy: 0.7916
    claim: under LS-PGA
    accuracy: 0.3
    authors:
      description: LS-PGA, from zero and from normal logits
      attacks:
        - [attack=ls_pga]
        - [attack=ls_pga, attack.random_start=true]
    nonadaptive_attack: [attack=pgd, attack.steps=20]
    attack: [attack=bpda]
