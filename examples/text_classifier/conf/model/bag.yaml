_target_: models.BagOfWords
vocabulary: 4096
width: 16
