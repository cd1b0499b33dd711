name: cifar10
url: https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz
sha256: c4a38c50a1bc5f3a1c5537f2155ab9d68f9f25eb1ed8d9ddda3db29a59bca1dd
metadata:
  image_shape: [32, 32, 3]
  defaults:
    epsilon: {linf: 8/255, l2: 0.5}
    model: {quick: compact, full: wrn_34_10}
    n: {quick: 500, full: all}
