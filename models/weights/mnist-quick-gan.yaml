format_version: 1
recipe: gan
scale: quick
seed: 0
data:
  name: mnist
  images: 60000
  sha256: 2a9bac7d365be67de4ee2bde1b2e99976435fa84c8fa83c150b04c268c859699
schedules:
  gan:
    optimizer: adam
    steps: 18000
    batch_size: 64
    rate: 0.001
    rate_changes:
    - - 12000
      - 0.0004
    - - 16000
      - 0.0001
    betas:
    - 0.5
    - 0.9
critic_width: 16
critic_steps: 3
trained_on: tensorflow, cpu
picture: mnist-quick-gan.png
sha256: 73eb66dcf20d14023b43764ac7501df28f6d177ef061dd0c1c432248446b524f
