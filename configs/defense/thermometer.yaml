# Thermometer encoding.
name: thermometer
then: []
_target_: unmask.defenses.ThermometerEncoding
metadata:
  training: {classifier_recipe: thermometer}
  defaults: {dataset: cifar10, norm: linf, epsilon: 8/255}
  paper:
    source: Buckman et al.
    claimed_accuracy: 0.5
    claim: null
    accuracy: 0.0
    authors_attack: [attack=ls_pga]
    attack: [attack=bpda]
