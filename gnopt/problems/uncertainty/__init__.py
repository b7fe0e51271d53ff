"""What a trained network's curvature says about its predictions."""
