# One policy for everyone, from comparisons or rankings.
model:
  class_path: hetrlhf.modules.DPO
  init_args:
    beta: 0.1
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
    optimizer:
      learning_rate: 2.0e-5
data:
  batch_size: 8
