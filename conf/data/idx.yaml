# Your own directory of IDX files, in MNIST's layout: set data.path
kind: idx
