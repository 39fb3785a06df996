"""`rc.ElasticLoader` and `rc.Shards`: each sample once per epoch, whatever becomes of the ranks."""
