"""The ops that the model is written against, their two backends, and the choice between them."""
