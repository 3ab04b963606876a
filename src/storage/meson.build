storage_sources = files('batch.c', 'claim.c', 'engine.c', 'errand.c', 'name.c', 'order.c', 'staging.c')
