# Projection onto a generator's range.
name: defense_gan
then: []
_target_: unmask.defenses.DefenseGAN
restarts: 10
steps: 200
tangent: true # false gives the paper's surrogate, the identity
metadata:
  ranges: {restarts: [1, 1000]}
  training: {auxiliary_recipe: gan}
  defaults:
    dataset: mnist
    norm: l2
    epsilon: 4.0
    n: {quick: 20, full: all}
  paper:
    source: Samangouei et al.
    masking: vanishing
    model: {quick: compact, full: madry_cnn}
    claimed_accuracy: 0.7
    claim: 70% to over 95%, under C&W with no bound
    accuracy: 0.55
    authors:
      description: C&W through the projection
      attacks:
        # The gradient through the projection is zero, so the authors' 100 steps would only cost more.
        - [attack=cw, attack.steps=5, attack.rounds=1, attack.first_weight=100.0]
    nonadaptive_attack: [attack=fgsm]
    attack: [attack=bpda, attack.steps=30, attack.draws=2]
    auto_settings: [attack.effort=0.25]
