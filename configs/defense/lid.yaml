# Rejects inputs with a high local intrinsic dimensionality.
name: lid
then: []
_target_: unmask.defenses.LidDetector
metadata:
  training: {auxiliary_recipe: lid, depends_on_model: true}
  defaults: {dataset: cifar10, norm: linf, epsilon: 8/255}
  paper:
    source: Ma et al.
    masking: shattered
    model: {quick: compact, full: wrn_34_10}
    claimed_accuracy: 1.0
    claim: the failure rate of an unbounded attack
    accuracy: 0.05
    authors:
      description: targeted C&W with a penalty on the LID of the logits
      attacks:
        - [attack=cw_lid]
      conditions: [norm=l2, epsilon=2.0] # the authors set no bound, and their attack stays inside this one
      denominator: correct
    nonadaptive_attack: [attack=transfer]
    attack: [attack=high_confidence]
    further_attacks:
      - [attack=cw, attack.detector=penalty, attack.steps=50, attack.rounds=3, attack.first_weight=1.0,
         attack.stop_early=true]
