name: keras
path: null # file.keras, or file.py:function
white: 1.0 # the input value of a pixel at full intensity; 255 for some models
