format_version: 1
recipe: madry
scale: quick
seed: 0
data:
  name: mnist
  images: 60000
  sha256: 2a9bac7d365be67de4ee2bde1b2e99976435fa84c8fa83c150b04c268c859699
schedules:
  classifier:
    optimizer: muon
    steps: 2340
    batch_size: 128
    rate: 0.03
architecture: compact
precision: mixed_bfloat16
started_from: plain
attack:
  name: pgd
  threat: linf 0.3
  steps: 10
  step_size: 0.25
test_images: 10000
test_accuracy: 0.9931
trained_on: tensorflow, cpu
sha256: 9893c39efa0a4039740bb12f6b8ed1d58b422f41f9f44262d79c803ae3988a2c
