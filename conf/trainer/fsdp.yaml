# Shard any model over the ranks (FSDP2): add this as a second --config. See docs/scaling.md.
# It takes every GPU, in bf16-mixed where they have it. On a CPU, pass --trainer.devices 2.
model:
  init_args:
    backbone:
      activation_checkpointing: true
trainer:
  strategy:
    class_path: hetrlhf.modules.ShardedStrategy
    init_args:
      reshard_after_forward: true
