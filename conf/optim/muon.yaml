# Muon for hidden weight matrices and filters, and AdamW for the other parameters
name: muon
lr: 0.003
momentum: 0.9
weight_decay: 0.01
