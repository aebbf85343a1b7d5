# Appendix J's three axis rewards: trained on all of the validation rows, and measured on the test rows.
model:
  class_path: hetrlhf.modules.AxesReward
  init_args:
    backbone:
      name: CarperAI/openai_summarize_tldr_sft
      tokenizer: EleutherAI/gpt-j-6b  # that model comes without one
      frozen: 0.7
      cache_gb: 30
    optimizer:
      learning_rate: 1.0e-6
      head_learning_rate: 6.4e-5  # see reward.yaml
      warmup_steps: 150
data:
  path: openai/summarize_from_feedback:axis
  axes: [accuracy, coverage, coherence]
  validation_share: 0
  batch_size: 8
  grouped: false
trainer:
  max_epochs: 1
