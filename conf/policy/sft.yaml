# Learn to write the responses, or the chosen side of comparisons.
model:
  class_path: hetrlhf.modules.SFT
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
    optimizer:
      learning_rate: 2.0e-4
data:
  batch_size: 8
