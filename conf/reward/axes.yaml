# A head for each axis of a ratings table (Experiment 2).
model:
  class_path: hetrlhf.modules.AxesReward
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
data:
  batch_size: 8
