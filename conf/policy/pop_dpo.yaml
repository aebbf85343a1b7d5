# One policy for the annotators' pooled opinion (Alg 7), from opinions or from their votes.
model:
  class_path: hetrlhf.modules.POPDPO
  init_args:
    alpha: 0
    beta: 0.1
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
    optimizer:
      learning_rate: 2.0e-5
data:
  batch_size: 8
