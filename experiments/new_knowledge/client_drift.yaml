# A run that switches at a round equals the fork of FedAvg's run from that round.
- {config: cifar100_drift, seeds: 0-2, vary: {aggregator.rule: fedavg}}
- {config: cifar100_drift, seeds: 0-2, vary: {aggregator.rule: [scaffold, moon], aggregator.first_round: [0, 3]}}
