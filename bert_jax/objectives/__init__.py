"""What pre-training predicts: one file for each objective, with its model and its losses."""
