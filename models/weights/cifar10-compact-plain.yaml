format_version: 1
recipe: plain
scale: quick
seed: 0
data:
  name: cifar10
  images: 50000
  sha256: 3cb34bc1eb7b3510d605b1a112ba2921cd6b3cd80ca2d046129ed2eb563c0571
schedules:
  classifier:
    optimizer: muon
    steps: 3120
    batch_size: 256
    rate: 0.06
architecture: compact
precision: mixed_bfloat16
test_images: 10000
test_accuracy: 0.9145
trained_on: tensorflow, cpu
sha256: 9259148c03aede4b3afe03460aa34418092c7cb80139d8d1a6ddf9fdf8d030cb
