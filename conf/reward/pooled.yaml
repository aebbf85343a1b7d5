# One reward for everyone (the paper's Naive).
model:
  class_path: hetrlhf.modules.PooledReward
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
data:
  batch_size: 8
