# No attack: measures the clean accuracy.
name: none
