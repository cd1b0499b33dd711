name: nips17
# The commits in these URLs pin the files.
url: https://raw.githubusercontent.com/ylhz/tf_to_pytorch_model/3f4920ade1682e20e6f603dab27a8df5819bb0ee/dataset/dev_dataset.csv
images_url: https://raw.githubusercontent.com/yuyang-long/SSA/c955cf07c8372bfc4e9f17e647042e027f9f3b1d/dataset/images/
size: null # by default the input size of the model
metadata:
  types: {size: int}
  image_shape: [224, 224, 3] # if neither the data set nor the model sets a size
  defaults:
    epsilon: {linf: 4/255, l2: 3.0}
    model: {quick: resnet18, full: inception_v3}
    n: {quick: 8, full: 1000}
