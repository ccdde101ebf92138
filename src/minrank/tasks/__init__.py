"""A LightningDataModule for each task."""
