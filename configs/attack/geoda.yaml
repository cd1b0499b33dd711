# A decision-based attack, for models that return only labels.
name: geoda
_target_: unmask.attacks.GeoDA
steps: 12
queries: 10000
