"""What `audit` and `shrink` share: loading and measuring a pretrained model, and storing results."""
