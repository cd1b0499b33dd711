format_version: 1
recipe: thermometer
scale: quick
seed: 0
data:
  name: cifar10
  images: 50000
  sha256: 3cb34bc1eb7b3510d605b1a112ba2921cd6b3cd80ca2d046129ed2eb563c0571
schedules:
  classifier:
    optimizer: muon
    steps: 1170
    batch_size: 256
    rate: 0.03
architecture: compact
precision: mixed_bfloat16
started_from: plain
test_images: 10000
test_accuracy: 0.9085
trained_on: tensorflow, cpu
sha256: 571a3cdc1a190f5308d7696ecbe30f62d722ed57f59778625fc6b05289f39d61
