# Ten classes of ImageNet at 160 pixels, selected by fast.ai
name: imagenette
image_size: 128
resize: crop
class_names:
  n01440764: tench
  n02102040: English springer
  n02979186: cassette player
  n03000684: chain saw
  n03028079: church
  n03394916: French horn
  n03417042: garbage truck
  n03425413: gas pump
  n03445777: golf ball
  n03888257: parachute
download:
  url: https://s3.amazonaws.com/fast-ai-imageclas
  md5:
    imagenette2-160.tgz: e793b78cc4c9e9a4ccc0c1155377a412
