# Your own images, one directory per class: set data.path
kind: image_folder
batch_size: 32
