"""What a run stores: its folder and its journal."""
