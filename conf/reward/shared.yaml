# A head for each annotator on a shared representation (Alg 1).
model:
  class_path: hetrlhf.modules.SharedReward
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
data:
  batch_size: 8
