"""The agent: what the policy is shown, and what its replies mean."""
