# 70,000 handwritten 28x28 digits, by Yann LeCun, Corinna Cortes and Christopher Burges
name: mnist
val_size: 5000
download:
  url: https://ossci-datasets.s3.amazonaws.com/mnist
  md5:
    train-images-idx3-ubyte.gz: 6bbc9ace898e44ae57da46a324031adb
    train-labels-idx1-ubyte.gz: a25bea736e30d166cdddb491f175f624
    t10k-images-idx3-ubyte.gz: 2646ac647ad5339dbf082846283269ea
    t10k-labels-idx1-ubyte.gz: 27ae3e4e09519cfbb04c329615203637
