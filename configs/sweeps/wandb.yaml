# A sweep for wandb's own scheduler. From the repository's root:
#
#     wandb sweep configs/sweeps/wandb.yaml
#     wandb agent ENTITY/PROJECT/SWEEP_ID
#
# Each trial trains in runs/agent/ID. `config.KEY` reaches posemb as --config.KEY=VALUE.
program: posemb
method: grid
metric:
  name: train/validation_loss
  goal: minimize
parameters:
  config.model.position_embedding_type:
    values: [rope, alibi, kerple]
  config.train.learning_rate:
    values: [0.001, 0.003, 0.01]
  config.wandb.mode:
    value: online
command:
  - ${env}
  - ${interpreter}
  - -m
  - ${program}
  - train
  - --config=configs/laptop.py
  - --workdir=runs/agent
  - --wandb-trial
  - ${args}
