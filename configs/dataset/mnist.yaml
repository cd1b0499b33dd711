name: mnist
url: https://storage.googleapis.com/tensorflow/tf-keras-datasets/mnist.npz
sha256: 731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1
metadata:
  image_shape: [28, 28, 1]
  defaults:
    epsilon: {linf: 0.3, l2: 2.0}
    model: {quick: compact, full: madry_cnn}
    n: {quick: 500, full: all}
