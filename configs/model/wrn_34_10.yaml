name: wrn_34_10
