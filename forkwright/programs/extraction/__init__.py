"""`extract`, and the evidence that it weighs beside the model's."""
