# Targeted C&W with a penalty on the LID of the logits, as Ma et al. ran it.
name: cw_lid
_target_: unmask.attacks.CarliniWagnerLid
steps: 50
rounds: 4
learning_rate: 0.01
first_weight: 0.1
