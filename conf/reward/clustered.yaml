# A head for each cluster of annotators (Alg 2).
model:
  class_path: hetrlhf.modules.ClusteredReward
  init_args:
    clusters: 2
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
data:
  batch_size: 8
