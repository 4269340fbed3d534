# 1,797 handwritten 8x8 digits that ship with scikit-learn
name: digits
