# One policy that is steered to any person, cluster or compromise of a reward run. Set model.reward.run.
model:
  class_path: hetrlhf.modules.PersonalPolicy
  init_args:
    beta: 0.3
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.8
    optimizer:
      learning_rate: 2.0e-4
data:
  batch_size: 16
  grouped: false
trainer:
  max_steps: 200
