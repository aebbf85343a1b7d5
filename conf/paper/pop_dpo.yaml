# POP-DPO (Alg 7), which the paper does not run, at Appendix J's settings for fine-tuning a language model.
model:
  class_path: hetrlhf.modules.POPDPO
  init_args:
    lost_mass_penalty: 0
    loss: sampled
    backbone:
      name: CarperAI/openai_summarize_tldr_sft
      tokenizer: EleutherAI/gpt-j-6b  # that model comes without one
      frozen: 0.7
      cache_gb: 150
    optimizer:
      learning_rate: 5.0e-6
data:
  path: openai/summarize_from_feedback
  top_annotators: 5
  balanced: true
  batch_size: 4
trainer:
  max_epochs: 1
