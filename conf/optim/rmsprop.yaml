# RMSprop
name: rmsprop
lr: 0.001
momentum: 0
