# Your own Datasets, DataLoaders or LightningDataModule, streamed
_target_: minrank.Loaders
data: null  # the import path of a function that returns them, or of a LightningDataModule
path: null  # or a .safetensors file whose X and Y reach the model as they are
loss: null  # the import path of a function of (prediction, target); null follows the targets' type
metric: null  # accuracy, f1 (macro), auroc, mae, or an import path; null judges by the loss
higher_is_better: null  # for a function; null tries it on right and wrong predictions
target: null  # the test metric that counts as solved
tolerance: null  # with no target, how far a rank may trail the reference
held_out: 0.2  # the fraction of the training data to test on, unless there is a test part
