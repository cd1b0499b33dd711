format_version: 1
recipe: madry
scale: quick
seed: 0
data:
  name: cifar10
  images: 50000
  sha256: 3cb34bc1eb7b3510d605b1a112ba2921cd6b3cd80ca2d046129ed2eb563c0571
schedules:
  classifier:
    optimizer: muon
    steps: 3510
    batch_size: 256
    rate: 0.04
architecture: compact
precision: mixed_bfloat16
started_from: plain
attack:
  name: pgd
  threat: linf 8/255
  steps: 2
  step_size: 0.625
test_images: 10000
test_accuracy: 0.7944
trained_on: tensorflow, cpu
sha256: c39d429fc955f53d2994431b0d512ea50281a61b99ea8ff92eacb95b22e79f01
