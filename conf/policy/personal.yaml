# One policy that is steered to any person, cluster or compromise of a reward run. Set model.reward.run.
model:
  class_path: hetrlhf.modules.PersonalPolicy
  init_args:
    beta: 0.5
    backbone:
      name: HuggingFaceTB/SmolLM2-135M
      frozen: 0.7
    optimizer:
      learning_rate: 1.0e-4
data:
  batch_size: 16
  grouped: false
trainer:
  max_steps: 400
