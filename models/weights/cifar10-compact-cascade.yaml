format_version: 1
recipe: cascade
scale: quick
seed: 0
data:
  name: cifar10
  images: 50000
  sha256: 3cb34bc1eb7b3510d605b1a112ba2921cd6b3cd80ca2d046129ed2eb563c0571
schedules:
  source:
    optimizer: muon
    steps: 260
    batch_size: 128
    rate: 0.02
  final:
    optimizer: muon
    steps: 975
    batch_size: 128
    rate: 0.02
architecture: compact
precision: mixed_bfloat16
started_from: plain
test_images: 10000
test_accuracy: 0.8883
trained_on: tensorflow, cpu
sha256: 2383593d6aada0f2b3f841dea7dbf98009464cb839da65517b667ffca0bbe6e8
