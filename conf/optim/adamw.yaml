# Adam with decoupled weight decay; momentum is its beta1
name: adamw
lr: 0.001
momentum: 0.9
weight_decay: 0.01
