# Appendix J's PPO: AdamW at 5e-6, batches of 4, 128 rollouts. The rest is from TRLX's TL;DR example.
# Set model.reward.run, and model.reward.member or model.reward.alpha.
model:
  class_path: hetrlhf.modules.PPO
  init_args:
    backbone:
      name: CarperAI/openai_summarize_tldr_sft
      tokenizer: EleutherAI/gpt-j-6b  # that model comes without one
      frozen: 0.72  # 8 of GPT-J's 28 layers train
      max_length: 550
      pass_tokens: 2048
    optimizer:
      learning_rate: 5.0e-6
      weight_decay: 0.01
      warmup_steps: 0
    reward:
      missing_eos_penalty: 0
    rollout:
      samples: 1
      max_new_tokens: 50
    update:
      epochs: 4
      minibatches: 32
      value_weight: 0.2
    kl:
      beta: 0.1
      target: 6
      horizon: 10000
data:
  path: trl-lib/tldr
  batch_size: 128
trainer:
  max_steps: 100000
  limit_val_batches: 1
  limit_test_batches: 1
