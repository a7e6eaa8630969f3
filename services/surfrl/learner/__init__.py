"""The learner service: a batch in, the next weight version out."""
