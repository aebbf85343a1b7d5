# Follow a reward run (Alg 1, 2, 4). Set model.reward.run, and model.reward.member or model.reward.alpha.
model:
  class_path: hetrlhf.modules.PPO
  init_args:
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
    optimizer:
      learning_rate: 3.0e-5
data:
  batch_size: 16
