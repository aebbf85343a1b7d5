# Llama 3's SFT stage. The paper gives no settings for it; these fit one A100.
model:
  class_path: hetrlhf.modules.SFT
  init_args:
    backbone:
      name: meta-llama/Meta-Llama-3-8B
      frozen: 0.7
      pass_tokens: 2048
      cache_gb: 0  # each text is seen once
    optimizer:
      learning_rate: 1.0e-5
      warmup_steps: 100
data:
  path: trl-lib/tldr
  batch_size: 16
trainer:
  max_epochs: 1
