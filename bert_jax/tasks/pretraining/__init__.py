"""The task `pretrain`: its records, and the model that it starts from."""
