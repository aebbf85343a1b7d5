# Simulated annotators in three groups compare travel plans; a head is fitted for each annotator.
model:
  class_path: hetrlhf.modules.SharedReward
  init_args:
    backbone:
      name: sentence-transformers/all-MiniLM-L6-v2
      frozen: 1
data:
  simulation:
    annotators: 30
    clusters: 3
    labels: 80
  validation_share: 0.2
