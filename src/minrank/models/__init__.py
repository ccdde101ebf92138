"""A LightningModule for each architecture."""
