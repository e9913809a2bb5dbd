_target_: models.Convolutional
vocabulary: 4096
width: 16
dropout: 0.1
