format_version: 1
recipe: patches
scale: quick
seed: 0
data:
  name: cifar10
  images: 50000
  sha256: 3cb34bc1eb7b3510d605b1a112ba2921cd6b3cd80ca2d046129ed2eb563c0571
schedules: {}
patches: 36000
source_images: 50000
trained_on: tensorflow, cpu
sha256: 745b627cfe3a6ecb48dea2440da8b643aed2b47fbcd58fbff090837c60e4980f
