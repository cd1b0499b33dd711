# Purification by a PixelCNN.
name: pixeldefend
then: []
_target_: unmask.defenses.PixelDefend
radius: 16 # in uint8 values
metadata:
  ranges: {radius: [0, 255]}
  training: {auxiliary_recipe: pixelcnn}
  defaults: {dataset: cifar10, norm: linf, epsilon: 8/255}
  paper:
    source: Song et al.
    masking: vanishing
    model: {quick: compact, full: wrn_34_10}
    claimed_accuracy: 0.46
    claim: under attacks on the undefended network; 70% for the best variant
    accuracy: 0.09
    authors:
      description: FGSM and I-FGSM on the undefended network
      attacks:
        - [attack=ifgsm, attack.steps=1, attack.step_size=1.0]
        - [attack=ifgsm, attack.step_size=0.125]
    nonadaptive_attack: [attack=transfer]
    attack: [attack=bpda]
