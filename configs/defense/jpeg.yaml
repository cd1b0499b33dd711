# JPEG compression.
name: jpeg
then: []
_target_: unmask.defenses.JpegCompression
quality: 75
metadata:
  ranges: {quality: [1, 100]}
  defaults:
    dataset: {quick: nips17, full: imagenet}
    norm: l2
    rms_epsilon: 0.005 # epsilon / sqrt(H * W * C)
  paper:
    source: Guo et al.
    masking: shattered
    model: {quick: resnet18, full: inception_v3}
    claimed_accuracy: null
    claim: a baseline of its authors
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
