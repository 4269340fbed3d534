# Adadelta; momentum is its rho
name: adadelta
lr: 1.0
momentum: 0.9
