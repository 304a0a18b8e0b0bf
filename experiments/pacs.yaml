# Other images and another scenario, with the settings unchanged. Its --data is the PACS folder.
config: pacs_small
methods: c2prompt_plus, c2prompt, ridge
seeds: 0
