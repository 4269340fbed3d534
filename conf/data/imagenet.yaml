# ImageNet-1k, not downloaded: set data.path to a directory or S3 prefix with train/ and val/
name: imagenet
kind: image_folder
image_size: 224
resize: crop
test_size: 0
