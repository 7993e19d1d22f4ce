"""What all models that give masks share."""
