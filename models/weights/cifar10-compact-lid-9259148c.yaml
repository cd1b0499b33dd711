format_version: 1
recipe: lid
scale: quick
seed: 0
data:
  name: cifar10
  images: 50000
  sha256: 3cb34bc1eb7b3510d605b1a112ba2921cd6b3cd80ca2d046129ed2eb563c0571
schedules: {}
examples_from: cw
examples: 982
held_out_auc: 0.9963
held_out_detection_rate: 1.0
trained_on: tensorflow, cpu
sha256: b3b75c051080b664e665e31c14996af77f788fd006fba033d16b08f877577cee
