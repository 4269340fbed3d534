# Adam; momentum is its beta1
name: adam
lr: 0.001
momentum: 0.9
