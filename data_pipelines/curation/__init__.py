"""What `vlp filter` and the held-out split know about images: perceptual hashes, copies and image-text scores."""
