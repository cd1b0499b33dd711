# Random resizing and padding.
name: randomization
then: []
_target_: unmask.defenses.Randomization
pad_value: 0.5 # gray
metadata:
  ranges: {pad_value: [0, 1]}
  defaults:
    dataset: {quick: nips17, full: imagenet}
    norm: linf
    epsilon: 8/255
  paper:
    source: Xie et al.
    masking: stochastic
    model: {quick: resnet18, full: inception_v3}
    claimed_accuracy: 0.328
    claim: of correctly classified images, under an attack on fixed patterns
    accuracy: 0.0
    authors:
      description: FGSM over 21 fixed patterns; the patterns and the radius are unconfirmed
      attacks:
        - [attack=ifgsm, attack.fixed_patterns=true, attack.steps=1, attack.step_size=1.0]
      conditions: [epsilon=10/255]
      denominator: correct
    nonadaptive_attack: [attack=pgd, attack.steps=20, attack.draws=3, attack.fixed_draws=true, attack.stop_early=false]
    attack: [attack=eot_pgd]
    targeted: {}
