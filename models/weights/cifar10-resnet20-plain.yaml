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
    steps: 5070
    batch_size: 256
    rate: 0.04
architecture: resnet20
precision: float32
test_images: 10000
test_accuracy: 0.918
trained_on: tensorflow, cpu
sha256: b237670845ea845850aa4141425f7e41e740be4ac3d567bd01a12d68937217f5
