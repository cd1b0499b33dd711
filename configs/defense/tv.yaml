# Total variation minimization on half of the pixels.
name: tv
then: []
_target_: unmask.defenses.TotalVariationMinimization
weight: 0.03
keep: 0.5
solver: paper # split Bregman as in Athalye et al., or converged
metadata:
  ranges: {keep: [0.000001, 1]}
  choices: {solver: [paper, converged]}
  defaults:
    dataset: {quick: nips17, full: imagenet}
    norm: l2
    rms_epsilon: 0.005 # epsilon / sqrt(H * W * C)
  paper:
    source: Guo et al.
    masking: shattered
    model: {quick: resnet18, full: inception_v3}
    claimed_accuracy: 0.6
    claim: the strongest of five transformations, at l2 0.01 of the image's norm
    accuracy: 0.0
    authors:
      description: FGSM and I-FGSM on the undefended network
      attacks:
        - [attack=ifgsm, attack.steps=1, attack.step_size=1.0]
        - [attack=ifgsm]
    nonadaptive_attack: [attack=transfer]
    attack: [attack=bpda]
    targeted: {}
    second: {rms_epsilon: 0.029}
