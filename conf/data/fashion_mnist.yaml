# 70,000 28x28 images of clothing, by Zalando Research
name: fashion_mnist
val_size: 5000
class_names:
  "0": T-shirt/top
  "1": Trouser
  "2": Pullover
  "3": Dress
  "4": Coat
  "5": Sandal
  "6": Shirt
  "7": Sneaker
  "8": Bag
  "9": Ankle boot
download:
  url: http://fashion-mnist.s3-website.eu-central-1.amazonaws.com
  md5:
    train-images-idx3-ubyte.gz: 8d4fb7e6c68d591d4c3dfef9ec88bf0d
    train-labels-idx1-ubyte.gz: 25c81989df183df01b3e8a0aad5dffbe
    t10k-images-idx3-ubyte.gz: bef4ecab320f06d8554ea6380940ec79
    t10k-labels-idx1-ubyte.gz: bb300cfdad3c16e7a12a480ee83cd310
