name: torch
path: null # file.py:function, which returns a module that takes N x C x H x W
white: 1.0 # the input value of a pixel at full intensity; 255 for some models
mean: null # the model receives (white * x - mean) / std; a number, or a list with one for each channel
std: null
metadata:
  types: {mean: channels, std: channels}
