"""Values of which each rank holds a share: how the shares lie, and how they are merged and divided anew."""
