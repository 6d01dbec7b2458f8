"""ShardedTensor."""
