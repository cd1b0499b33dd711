# The mean prediction of random crops.
name: crop
then: []
_target_: unmask.defenses.CropEnsemble
passes: 30
metadata:
  ranges: {passes: [1, 10000]}
  defaults:
    dataset: {quick: nips17, full: imagenet}
    norm: l2
    rms_epsilon: 0.005 # epsilon / sqrt(H * W * C)
  paper:
    source: Guo et al.
    masking: stochastic
    model: {quick: resnet18, full: inception_v3}
    claimed_accuracy: null
    claim: a baseline of its authors
    accuracy: 0.0
    authors:
      description: I-FGSM on the undefended network
      attacks:
        - [attack=ifgsm]
    nonadaptive_attack: [attack=transfer]
    attack: [attack=eot_pgd, attack.draws=1]
    targeted: {max_images: {default: 4, published: 8}}
    second: {rms_epsilon: 0.029}
