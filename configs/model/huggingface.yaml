name: huggingface
path: null # a repository such as microsoft/resnet-50, or a directory that save_pretrained wrote
mean: null # null selects the values of the model's image processor
std: null
metadata:
  types: {mean: channels, std: channels}
