"""The noised questions that are put to the data beside training: for planning, and for the model card."""
