"""Model families, and the one forward pass that inference and the learner share."""
