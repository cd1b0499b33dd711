name: folder
path: null # a directory with a subdirectory for each class or a CSV file of labels, or that file
size: null # resize and crop each image to this side length
channels: null # 1 or 3; by default inferred from the files
bit_depth: null # the bits in use in 16-bit and 32-bit files, such as 12
metadata:
  types: {size: int, channels: int}
  defaults:
    epsilon: {linf: 8/255, l2: 0.5}
    model: compact
    n: {quick: 1000, full: all}
