# Stochastic gradient descent
name: sgd
lr: 0.1
momentum: 0
