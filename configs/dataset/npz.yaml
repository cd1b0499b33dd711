name: npz
path: null # a file with arrays x and y
metadata:
  defaults:
    epsilon: {linf: 8/255, l2: 0.5}
    model: compact
    n: {quick: 1000, full: all}
