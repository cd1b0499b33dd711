format_version: 1
recipe: thermometer_adv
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
    batch_size: 128
    rate: 0.03
architecture: compact
precision: mixed_bfloat16
started_from: thermometer
attack:
  name: ls_pga
  steps: 3
  step_size: 0.01
  cooling: 1.2
  signed: true
  threat: linf 8/255
test_images: 10000
test_accuracy: 0.7186
trained_on: tensorflow, cpu
sha256: 5a55eb536856741ab16ee77b4310caaa2a85512a9dbc690d2c4a411da018f14b
