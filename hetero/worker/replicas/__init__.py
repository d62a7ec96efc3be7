"""What the replicas of one worker do together, through `torch.distributed`."""
