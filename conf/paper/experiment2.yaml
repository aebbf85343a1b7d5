# Experiment 2 (Section 6.2, Appendix J.1): hetrlhf experiment conf/paper/experiment2.yaml --out DIR
experiment: 2
title: "Experiment 2: accuracy, coverage and coherence, aggregated"
data: openai/summarize_from_feedback:axis
prompts: trl-lib/tldr
alphas: [-.inf, -1, 0, 1, .inf]
backbone:
  name: CarperAI/openai_summarize_tldr_sft  # has had its SFT stage
  tokenizer: EleutherAI/gpt-j-6b  # that model comes without one
reward:
  config: conf/paper/axes.yaml
ppo:
  config: conf/paper/ppo.yaml
