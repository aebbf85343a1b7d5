# A policy for each cluster of annotators (Alg 3). Set model.clusters, or model.start_run to compare's best/.
model:
  class_path: hetrlhf.modules.ClusterDPO
  init_args:
    beta: 0.1
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
      lora_rank: 16
    optimizer:
      learning_rate: 2.0e-5
data:
  batch_size: 8
