defaults:
  - model: bag
  - scheduler: cosine
  - _self_

task: examples/text_classifier/task.py  # from the top of the repository
best_by: f1
lr: 0.03
weight_decay: 0.1
steps: 150
eval_every: 50
