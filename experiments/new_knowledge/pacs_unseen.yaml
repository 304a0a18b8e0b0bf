# Each domain is left out in turn.
- {config: pacs_unseen, seeds: 0-2, vary: {scenario.held_out: &domains [sketch, cartoon, art_painting, photo], aggregator.rule: [None, generalization_adjustment]}}
- {config: pacs_unseen, seeds: 0-2, vary: {scenario.held_out: *domains, train.mixstyle: 0.5}}
