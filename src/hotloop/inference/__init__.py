"""Using a trained model: generating, scoring and evaluating."""
