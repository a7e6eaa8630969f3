"""Settings: a file for each section, their loading, and the shipped recipes."""
