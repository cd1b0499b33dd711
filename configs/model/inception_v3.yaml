name: inception_v3
size: 299
crop: 0.875
