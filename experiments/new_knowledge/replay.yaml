config: cifar100_fcil_small
methods: ccvr
seeds: 0-2
fields: {method.tunes: head}
vary: {method.all_classes: [false, true]}
