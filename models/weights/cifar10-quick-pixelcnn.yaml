format_version: 1
recipe: pixelcnn
scale: quick
seed: 0
data:
  name: cifar10
  images: 50000
  sha256: 3cb34bc1eb7b3510d605b1a112ba2921cd6b3cd80ca2d046129ed2eb563c0571
schedules:
  pixelcnn:
    optimizer: muon
    steps: 4000
    batch_size: 16
    rate: 0.02
filters: 40
depth: 5
components: 3
test_images: 10000
test_bits_per_dimension: 3.5
trained_on: tensorflow, cpu
sha256: 5cd591ebd66f43fb30a82c7cee400380b16dab3d90e0c10fb213fd3bc43b2413
