"""What a forward reads beside its tensors, all of which a kernel bakes in: record it, make facts of it, check them."""
