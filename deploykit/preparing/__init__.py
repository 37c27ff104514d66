"""What an export and a training run both start with: the plan, the model, and the data to fit on."""
