# Appendix J's reward model: a plain head for each annotator on the general representation (PG).
model:
  class_path: hetrlhf.modules.SharedReward
  init_args:
    estimator: plain
    ridge: 0
    bound: 4  # Assumption 1's B, to which the paper gives no value. Unbounded, EM overfits few rows
    backbone:
      name: CarperAI/openai_summarize_tldr_sft
      tokenizer: EleutherAI/gpt-j-6b  # that model comes without one
      frozen: 0.7
      pooling: last
    optimizer:
      learning_rate: 1.0e-6
      # Heads read features over the root of their width, so this is 1e-6 on the 4,096 raw ones.
      head_learning_rate: 6.4e-5
      warmup_steps: 150
data:
  path: openai/summarize_from_feedback
  batch_size: 8
  grouped: false
trainer:
  max_epochs: 1
