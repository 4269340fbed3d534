# SGD with Nesterov momentum
name: nesterov
lr: 0.01
momentum: 0.9
