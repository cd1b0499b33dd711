# Image quilting from a database of clean patches.
name: quilting
then: []
_target_: unmask.defenses.Quilting
neighbours: 10
metadata:
  training:
    auxiliary_recipe: patches
    dataset: {quick: cifar10, full: imagenet}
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
    note: the patch bank is a stand-in, cut from CIFAR-10
    authors:
      description: FGSM and I-FGSM on the undefended network
      attacks:
        - [attack=ifgsm, attack.steps=1, attack.step_size=1.0]
        - [attack=ifgsm]
    nonadaptive_attack: [attack=transfer]
    attack: [attack=bpda, attack.draws=4]
    auto_settings: [attack.effort=0.5]
    targeted: {max_images: {default: 4, published: 16}}
    second: {rms_epsilon: 0.029}
