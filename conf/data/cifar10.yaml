# 60,000 32x32 photos in ten classes, by Alex Krizhevsky, Vinod Nair and Geoffrey Hinton
name: cifar10
val_size: 5000
class_names:
  "0": airplane
  "1": automobile
  "2": bird
  "3": cat
  "4": deer
  "5": dog
  "6": frog
  "7": horse
  "8": ship
  "9": truck
download:
  url: https://www.cs.toronto.edu/~kriz
  md5:
    cifar-10-python.tar.gz: c58f30108f718f92721af3b95e74349a
