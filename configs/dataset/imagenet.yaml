name: imagenet
path: null # the directory that contains val/; by default imagenet/ in data_dir
size: null # by default the input size of the model
metadata:
  types: {size: int}
  image_shape: [224, 224, 3] # if neither the data set nor the model sets a size
  defaults:
    epsilon: {linf: 4/255, l2: 3.0}
    model: {quick: resnet18, full: inception_v3}
    n: {quick: 8, full: 1000}
