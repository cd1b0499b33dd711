format_version: 1
recipe: plain
scale: quick
seed: 0
data:
  name: mnist
  images: 60000
  sha256: 2a9bac7d365be67de4ee2bde1b2e99976435fa84c8fa83c150b04c268c859699
schedules:
  classifier:
    optimizer: muon
    steps: 1872
    batch_size: 256
    rate: 0.06
architecture: compact
precision: mixed_bfloat16
test_images: 10000
test_accuracy: 0.9963
trained_on: tensorflow, cpu
sha256: 4bb47a4fd6980596d06dc3dcadf36259924d99da3b3abde6047fb4cd980d95f3
