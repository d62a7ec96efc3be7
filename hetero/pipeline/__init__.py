"""`Pipeline`: a spec on its workers, with autograd, training and recovery."""
